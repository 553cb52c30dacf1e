"""What a row holds before anything is written to it."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from forerec.errors import InputError
from forerec.kernels import kernels_for
from forerec.kernels.jobs import INITIALISE, jobs_of
from forerec.specs import EmbeddingConfig

INIT_BLOCK_ROWS = 256  # Stored models rely on this: another size would change their unwritten rows.
_CPU = torch.device("cpu")


def derive_seed(seed: int, number: int) -> int:
    """A 63-bit seed for one block or step of a table (a SplitMix64 output)."""
    x = (seed + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ x >> shift) * factor % 2**64
    return x >> 1


class FirstValues:
    """A pure function of (seed, row, column), shared by a table and its shards."""

    def __init__(self, config: EmbeddingConfig, seed: int) -> None:
        self.config, self.seed = config, seed

    def fill(self, out: torch.Tensor, rows: torch.Tensor, among: range, columns: range) -> None:
        """Fill a contiguous float32 matrix, on the device of `rows`, with columns of rows `among[rows]`."""
        config = self.config
        if config.init_fn is not None:
            self._fill_by_blocks(out, among.start + rows * among.step, columns)
            return
        job = jobs_of(
            INITIALISE,
            1,
            count=len(rows),
            width=len(columns),
            rows=rows.data_ptr(),
            row_start=among.start,
            row_step=among.step,
            column=columns.start,
            seed=self.seed,
            target=out.data_ptr(),
            low=config.get_weight_init_min(),
            high=config.get_weight_init_max(),
        )
        kernels_for(out.device).initialise(job)

    def _fill_by_blocks(self, out: torch.Tensor, ids: torch.Tensor, columns: range) -> None:
        config = self.config
        ids, order = ids.sort()
        blocks, counts = (ids // INIT_BLOCK_ROWS).unique_consecutive(return_counts=True)
        sizes = counts.tolist()
        for block, own, places in zip(blocks.tolist(), ids.split(sizes), order.split(sizes), strict=True):
            first = block * INIT_BLOCK_ROWS
            shape = min(INIT_BLOCK_ROWS, config.num_embeddings - first), config.embedding_dim
            values = torch.full(shape, torch.nan, dtype=torch.float32, device=_CPU)
            with (
                torch.no_grad(),
                torch.autocast("cpu", enabled=False),
                _Seeded(derive_seed(self.seed, block)),
            ):
                config.init_fn(values)  # type: ignore[misc]
            if values.isnan().any():
                raise InputError(f"table {config.name!r}: init_fn must fill the tensor it is given, in place")
            out[places] = values[own - first, columns.start : columns.stop]


class _Seeded(TorchDispatchMode):
    """Gives this thread's random operations their own generator.

    Rows are also made on background lanes, where seeding the global one would disturb the model's dropout.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags and kwargs.get("generator") is None:
            func, kwargs = _with_generator(func), {**kwargs, "generator": self._generator}
        return func(*args, **kwargs)


def _with_generator(operation: Any) -> Any:
    wanted = {argument.name for argument in operation._schema.arguments} | {"generator"}
    packet = operation.overloadpacket
    for overload in (operation, *(getattr(packet, name) for name in packet.overloads())):
        if {argument.name for argument in overload._schema.arguments} == wanted:
            return overload
    raise InputError(
        f"init_fn calls {operation}, which cannot be seeded: use torch.nn.init or Tensor.normal_"
    )

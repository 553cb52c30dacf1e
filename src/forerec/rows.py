"""A table's rows by id, under any plan, tier and precision."""

from typing import Any

import numpy as np
import torch
from torch import nn

from forerec.comm import Channel, on_all_ranks
from forerec.errors import InputError
from forerec.kernels.jobs import FORMATS, POOL, Bags, Window, jobs_of
from forerec.lookup.owner import Owner
from forerec.lookup.vectors import vectors_at
from forerec.storage import Store
from forerec.tables import RowBlock, Table, communicator_of, named_tables
from forerec.tables.devices import DeviceReplicas


def read_rows(model: nn.Module, table: str, ids: Any) -> torch.Tensor:
    """Float32 `[len(ids), width]` on the CPU, as a lookup gives them. All ranks call it, with any ids."""
    found, channel, every, _ = _shared(model, table, ids, None)
    unique, inverse = torch.cat(every).unique(return_inverse=True)
    values, program = (
        torch.zeros(len(unique), found.spec.width, device="cpu").float(),
        found._collection.program(),
    )

    def read() -> None:
        with program.rows_lock:
            for owner in program.owners:
                _read_shards(owner, found, unique, values)

    on_all_ranks(channel, "read rows", read)
    if channel is not None and found.placement.sharding != "replicated":  # Other ranks have zeros there.
        channel.all_reduce("rows", values.view(torch.int32)).result()
    if found.spec.padding is not None:
        values[unique == found.spec.padding] = 0
    return values[inverse.split(list(map(len, every)))[0 if channel is None else channel.rank]]


def write_rows(model: nn.Module, table: str, ids: Any, values: torch.Tensor) -> None:
    """Set these rows, and leave their optimizer state alone. All ranks call it, each with its own ids.

    Of an id that is given several times the last counts, and the highest rank's is last.
    """
    found, channel, every, own = _shared(model, table, ids, torch.as_tensor(values))
    for rank, rows in enumerate(every):
        block = own
        if channel is not None:
            block = own if rank == channel.rank else own.new_empty(len(rows), found.spec.width)
            channel.broadcast("rows", block, rank).result()
        last = len(rows) - 1 - torch.from_numpy(np.unique(rows.numpy()[::-1], return_index=True)[1])
        written = RowBlock(rows[last], range(found.spec.width), block[last], {})
        on_all_ranks(channel, "write rows", lambda: found.write_block(written))  # noqa: B023


def _shared(
    model: nn.Module, name: str, ids: Any, values: torch.Tensor | None
) -> tuple[Table, Channel | None, list[torch.Tensor], torch.Tensor]:
    """The table, the ranks' channel, each rank's checked ids, and this rank's values."""
    model = model.replicas[0] if isinstance(model, DeviceReplicas) else model
    channel = None if (comm := communicator_of(model)) is None else comm.channel("step")
    tables = named_tables(model)
    named = [tables[name]] if name in tables else [t for t in tables.values() if t.spec.name == name]

    def check() -> int:
        if len(named) != 1:
            raise InputError(f"{name!r} must be one of the model's tables, which are {list(tables)}")
        spec, rows = named[0].spec, torch.as_tensor(ids)
        if rows.dim() != 1 or (len(rows) and (rows.is_floating_point() or rows.dtype is torch.bool)):
            raise InputError(f"ids must be a vector of integers, not {rows.dtype} {list(rows.shape)}")
        if len(wrong := (rows := rows.long())[(rows < 0) | (rows >= spec.rows)]):
            raise InputError(
                f"table {name!r} has no id {int(wrong[0])}: its ids run from 0 to {spec.rows - 1}"
            )
        if values is not None and values.shape != (len(rows), spec.width):
            raise InputError(
                f"the values must have the shape {[len(rows), spec.width]}, not {list(values.shape)}"
            )
        return len(rows)

    counts, own = on_all_ranks(channel, "ids of rows", check), torch.as_tensor(ids).to("cpu", torch.int64)
    every = [own]
    if channel is not None:
        joined = own.new_zeros(sum(counts))
        (every := list(joined.split(counts)))[channel.rank].copy_(own)
        channel.all_reduce("ids", joined).result()
    floats = own if values is None else values.detach().to("cpu", torch.float32).contiguous()
    return named[0], channel, every, floats


def _read_shards(owner: Owner, table: Table, ids: torch.Tensor, values: torch.Tensor) -> None:
    """Fill in those rows and columns that this owner holds."""
    for store in owner.stores:
        for number, part in enumerate(store.parts):
            if part.shard.table != table.spec.key:
                continue
            rows, columns = part.shard.rows, part.shard.columns
            held = (ids >= rows.start) & (ids < rows.stop) & ((ids - rows.start) % rows.step == 0)
            own = ((ids[held] - rows.start) // rows.step).to(owner.device)
            values[held, columns.start : columns.stop] = _read_part(owner, store, number, own).cpu()


def _read_part(owner: Owner, store: Store, number: int, rows: torch.Tensor) -> torch.Tensor:
    """The lookup's own kernel reads them, as bags of one id."""
    part, kernels = store.parts[number], owner.kernels
    found = kernels.empty((len(rows), part.width))

    def copy(window: Window) -> None:
        (source, stride), cuts = window.addresses[number, :2], np.array([0, len(window.slots)])
        jobs = jobs_of(
            POOL, 1, width=part.width, format=FORMATS[part.data_type], source=source, source_stride=stride
        )
        offsets = torch.arange(len(window.slots) + 1, device=owner.device)
        target = np.array([found[window.first :].data_ptr()]), np.array([4 * part.width]), [found]
        bags = Bags(window.slots, offsets, None, kernels.put(cuts), cuts, cuts, True)
        kernels.pooler(jobs)(bags, vectors_at(kernels, *target))

    if len(rows):
        store.visit(rows, np.where(np.arange(len(store.parts) + 1) > number, len(rows), 0), copy, None, False)
    return found

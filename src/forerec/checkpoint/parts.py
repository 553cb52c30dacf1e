"""The parts of a model that are saved, and how they may differ from what is being loaded."""

from collections.abc import Mapping

import torch
from torch import nn

from forerec.errors import InputError, UsageError
from forerec.tables import Table, dense_state, named_tables

_NAMED = 8  # Differences that one error lists.


def parts_of(model: nn.Module) -> tuple[dict[str, Table], dict[str, torch.Tensor]]:
    """The tables by key, and the live dense tensors by state-dict key."""
    tables, dense = named_tables(model), dense_state(model)
    for name, value in dense.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_quantized:
            raise InputError(
                f"the model's state {name!r} is not a plain tensor: keep it in a buffer, or in `extra`"
            )
    for name, tensor in [*dense.items(), *((key, table.weight) for key, table in tables.items())]:
        if tensor.is_meta:
            raise UsageError(f"{name!r} is on the meta device and has no memory: call forerec.shard first")
    return tables, dense


def check_alike(source: str, given: Mapping[str, str], wanted: Mapping[str, str]) -> None:
    """Both map a part's name to a description of its shape."""
    differences = [f"{name} is missing from it" for name in wanted if name not in given]
    differences += [f"the model has no {name}" for name in given if name not in wanted]
    differences += [
        f"{name} is {given[name]} in it, but {shape} in the model"
        for name, shape in wanted.items()
        if given.get(name, shape) != shape
    ]
    if differences:
        more = f"; and {len(differences) - _NAMED} more" if len(differences) > _NAMED else ""
        raise InputError(
            f"{source} does not fit the model: {'; '.join(differences[:_NAMED])}{more}. "
            "Build the model as it was when it was saved"
        )

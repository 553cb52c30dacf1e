"""Clipping and loss scaling that see the tables' deferred gradients too."""

import math
from typing import Any

import torch
from torch import nn

from forerec.errors import InputError
from forerec.handles import Handle
from forerec.lookup import Program
from forerec.tables import communicator_of, named_collections
from forerec.tables.gradient import settle


def _deferred(model: nn.Module) -> list[Program]:
    collections = [each for each in named_collections(model).values() if each.optimizer is not None]
    settle(table for collection in collections for table in collection.tables)
    return [collection.drop_cleared_gradients() for collection in collections]


def _plain(model: nn.Module) -> list[torch.Tensor]:
    """The gradients that do not wait in a program."""
    return [p.grad for p in model.parameters() if p.grad is not None and not isinstance(p.grad, Handle)]


def _norm(model: nn.Module) -> torch.Tensor:
    comm = communicator_of(model)
    totals = [(program, program.gradients.total()) for program in _deferred(model)]
    squares = sum(program.updates.squared_norm(total) for program, total in totals if total)
    if comm is None or comm.rank == 0:  # Dense gradients are the same on every rank.
        values = [
            gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in _plain(model)
        ]
        squares += sum(float(torch.linalg.vector_norm(each, dtype=torch.float64)) ** 2 for each in values)
    total = torch.tensor([squares], dtype=torch.float64, device="cpu")
    if comm is not None:
        total = comm.channel("step").all_reduce("norm", total).result()
    return total[0].sqrt().float()


@torch.no_grad()
def _multiply(model: nn.Module, factor: float) -> None:
    for program in _deferred(model):
        program.gradients.scale(factor)
    for gradient in _plain(model):
        gradient.mul_(factor)


def clip_grad_norm_(model: nn.Module, max_norm: float) -> torch.Tensor:
    """Scale dense and table gradients so that their joint 2-norm, over all ranks, is at most `max_norm`.

    Returns the norm before clipping, the same on every rank. If it is not finite, the gradients stay as
    they are: skip the step, and call `zero_grad()`.
    """
    if not max_norm >= 0:
        raise InputError(f"max_norm must be 0 or more, not {max_norm}")
    norm = _norm(model)
    if math.isfinite(norm) and (factor := max_norm / (float(norm) + 1e-6)) < 1:
        _multiply(model, factor)
    return norm


class LossScaler:
    """Dynamic loss scaling, in place of `torch.amp.GradScaler`.

    ```
    scaler.scale(loss).backward()
    if scaler.unscale_(model):  # Clip here, if at all.
        sparse.step(); dense.step()
    model.zero_grad()
    ```
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        if not (
            0 < init_scale < math.inf and 0 < backoff_factor < 1 < growth_factor and growth_interval >= 1
        ):
            raise InputError(
                "a LossScaler needs init_scale > 0, 0 < backoff_factor < 1 < growth_factor "
                "and growth_interval >= 1"
            )
        self._scale, self._good_steps = init_scale, 0
        self._growth, self._backoff, self._interval = growth_factor, backoff_factor, growth_interval

    def get_scale(self) -> float:
        return self._scale

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss * self._scale

    def unscale_(self, model: nn.Module) -> bool:
        """Undo the scale, once a step, and adapt it. Returns whether all ranks' gradients are finite."""
        _multiply(model, 1 / self._scale)
        if not math.isfinite(_norm(model)):
            self._scale, self._good_steps = self._scale * self._backoff, 0
            return False
        self._good_steps += 1
        if self._good_steps == self._interval:
            self._scale, self._good_steps = self._scale * self._growth, 0
        return True

    def state_dict(self) -> dict[str, Any]:
        """JSON-able, so it can go into `forerec.save`'s `extra`."""
        return {"scale": self._scale, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scale, self._good_steps = state["scale"], state["good_steps"]

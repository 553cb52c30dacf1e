"""An export, loaded and ready for requests."""

import itertools
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from forerec.data import Batch, Encoder
from forerec.data.encoding.drift import Watch
from forerec.errors import InputError, UsageError
from forerec.inference import loading, plans
from forerec.inference.folder import ExportFolder
from forerec.kernels import checked_device
from forerec.models import DLRM, DCNv2, DeepFM
from forerec.planner import Constraint, Plan, Topology
from forerec.sparse import JaggedTensor, KeyedJaggedTensor
from forerec.tables import DeviceReplicas, named_collections, parse_devices, spread

PathLike = str | os.PathLike[str]


class Predictor:
    """A replica of the dense layers on each device, over one copy of the tables.

    Any number of threads may call it. Calls go to the replicas in turn, and run on the caller's thread.
    `checksum` identifies the export. `outputs` names its scores: ("score",), or ("score_A", "score_B") for a
    model of the labels A and B.
    """

    def __init__(self, model: DeviceReplicas, plan: Plan, encoder: Encoder | None, checksum: str) -> None:
        self.devices, self.plan, self.checksum = model.devices, plan, checksum
        self._encoder = encoder
        self.outputs: tuple[str, ...] = ("score",)
        self._replicas = list(zip(model.replicas, model.devices, strict=True))
        self._turns = itertools.count()
        self._watch = None if encoder is None else Watch(encoder.drift)
        self._on_cpu = self.devices[0].type == "cpu"
        for module in model.modules():
            if type(module) in (DLRM, DCNv2, DeepFM):  # The replicas are ours alone, so they cannot change.
                module._freeze()  # type: ignore[operator]

    @classmethod
    def load(
        cls,
        path: PathLike,
        devices: Sequence[torch.device | str] = ("cpu",),
        plan: Plan | PathLike | None = None,
        *,
        model: nn.Module | None = None,
        verify: bool = True,
        copy: bool = True,
    ) -> "Predictor":
        """Load what `forerec export` or `forerec.export` wrote. On the CPU, tables are memory-mapped.

        Args:
            devices: Such as ["cuda:0", "cuda:1"], or ["cpu", "cpu"] for two workers.
            plan: A plan for that many devices, or the path of its JSON. See `make_plan`.
            model: For a custom model, its module, best built on the meta device. It is left as it is.
            verify: Whether to read every file once for its checksum. Sizes are checked in any case.
            copy: Whether to map private copies, made in the folder for temporary files, so that anything may
                then be done to the export. Without them, nothing may write into its files.
        """
        targets = [checked_device(device) for device in parse_devices(devices)]
        folder = ExportFolder(path, verify, copy)
        encoder, skeleton = loading.read_encoder(folder), loading.skeleton(folder, model, with_dense=True)
        if plan is None:
            plan = plans.default_plan(skeleton, encoder, targets)
        elif not isinstance(plan, Plan):
            plan = plans.read_plan(plan)
        tables = {} if targets[0].type == "meta" else loading.read_tables(folder)
        return cls(spread(skeleton, plan, targets, tables.__getitem__), plan, encoder, folder.checksum)

    @staticmethod
    def make_plan(
        path: PathLike,
        topology: Topology,
        constraints: Mapping[str, Constraint] | None = None,
        *,
        model: nn.Module | None = None,
    ) -> Plan:
        """A plan for an export, on devices that this machine may lack. No weights are read."""
        folder = ExportFolder(path)
        skeleton = loading.skeleton(folder, model, with_dense=False)
        return plans.plan_for(skeleton, loading.read_encoder(folder), topology, constraints)

    @property
    def encoder(self) -> Encoder:
        if self._encoder is None:
            raise UsageError(
                "a custom model's export has no feature transforms: call the predictor with its own inputs"
            )
        return self._encoder

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own forward. Inputs are moved to the replica's device, where the result stays."""
        replica, device = self._replicas[next(self._turns) % len(self._replicas)]
        if not self._on_cpu:
            movable = (torch.Tensor, JaggedTensor, KeyedJaggedTensor)
            args, kwargs = tree_map_only(movable, lambda each: each.to(device), (args, kwargs))
        if torch.is_inference_mode_enabled():
            return replica(*args, **kwargs)
        with torch.inference_mode():
            return replica(*args, **kwargs)

    def predict(self, rows: pa.Table | pa.RecordBatch | Mapping[str, Any]) -> np.ndarray:
        """A float32 probability for each row of an Arrow table or a dict of columns, with raw values.

        It warns of a column that was known in training, and is now nearly always unseen or missing.
        """
        batch = self.encoder.encode(rows, self._watch)
        for warning in self._watch.take_warnings() if self._watch else ():
            warnings.warn(warning, stacklevel=2)
        return self.score(batch)

    def score(self, batch: Batch) -> np.ndarray:
        """A float32 probability for each row of a batch that the encoder made."""
        scores = self.logits(batch).sigmoid().numpy()
        if np.isnan(scores).any():
            raise InputError("the model gives scores that are not numbers; train it again")
        return scores

    def logits(self, batch: Batch) -> torch.Tensor:
        """On the CPU."""
        logits = self(batch.dense, batch.sparse)
        if logits.is_meta:
            raise InputError("on the meta device a model gives shapes, and no scores: use real devices")
        return logits.cpu()

    def warm(self) -> None:
        """Compile or load the kernels now, so that the first request does not wait for them."""
        for replica, device in self._replicas:
            with torch.inference_mode():
                for collection in named_collections(replica).values():
                    keys = list(dict.fromkeys(key for t in collection.tables for key in t.spec.features))
                    collection(_one_row(keys).to(device))
                if self._encoder is not None:
                    dense = torch.zeros(1, self._encoder.dense_width, device=device)
                    replica(dense, _one_row(self._encoder.keys).to(device))
        if self._encoder is not None:
            self.score(
                self._encoder.encode({name: pa.nulls(1, pa.string()) for name in self._encoder.inputs})
            )


def _one_row(keys: list[str]) -> KeyedJaggedTensor:
    ones = torch.ones(len(keys), dtype=torch.int64, device="cpu")
    return KeyedJaggedTensor(keys, ones - 1, ones.float(), ones)

"""A batch of several sparse features."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from forerec.errors import InputError
from forerec.sparse.bags import JaggedBase, no_bags
from forerec.sparse.jagged import JaggedTensor
from forerec.sparse.keys import Keys, refuse_unsupported


class KeyedJaggedTensor(JaggedBase, Keys):
    """The bags of several features, key by key: bag `k * stride + b` is key `k` of sample `b`.

    `features[key]` is a `JaggedTensor` that views one feature. It is a pytree.

    Args:
        keys: The features' names.
        values: The ids of all bags, [ids].
        weights: One for each id.
        lengths: Integers [keys × samples].
        offsets: Integers [keys × samples + 1], in place of `lengths` or beside them.
        stride: The number of samples, which otherwise follows from the lengths.
        length_per_key, offset_per_key, index_per_key: What those methods give. Passing the sizes spares a
            wait for the device.

    Raises:
        InputError: As `JaggedTensor` does, and for TorchRec's arguments for a batch size by key.
    """

    def __init__(
        self,
        keys: Sequence[str],
        values: Tensor,
        weights: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
        stride: int | None = None,
        *,
        length_per_key: Sequence[int] | None = None,
        offset_per_key: Sequence[int] | None = None,
        index_per_key: Mapping[str, int] | None = None,
        **unsupported: object,
    ) -> None:
        if unsupported:
            refuse_unsupported("KeyedJaggedTensor", unsupported)
        super().__init__(values, weights, lengths, offsets)
        self._set_keys(keys)
        self._stride = stride
        # Sizes that the caller already knows spare a wait for the device.
        self._length_per_key = None if length_per_key is None else list(length_per_key)
        self._offset_per_key = None if offset_per_key is None else list(offset_per_key)
        self._index_per_key = None if index_per_key is None else dict(index_per_key)
        # Work done ahead for this very object. No copy, of any kind, takes it along.
        self._prepared: dict[Any, Any] = {}
        self._shared: dict[Any, Any] | None = None  # Checked ids, while collections may share them.

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_prepared": {}, "_shared": None}

    @staticmethod
    def from_offsets_sync(
        keys: Sequence[str],
        values: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        stride: int | None = None,
        **further: Any,
    ) -> "KeyedJaggedTensor":
        """Build one from offsets, and `sync` it."""
        return KeyedJaggedTensor(keys, values, weights, None, offsets, stride, **further).sync()

    @staticmethod
    def from_lengths_sync(
        keys: Sequence[str],
        values: Tensor,
        lengths: Tensor,
        weights: Tensor | None = None,
        stride: int | None = None,
        **further: Any,
    ) -> "KeyedJaggedTensor":
        """Build one from lengths, and `sync` it."""
        return KeyedJaggedTensor(keys, values, weights, lengths, None, stride, **further).sync()

    @staticmethod
    def from_jt_dict(jt_dict: Mapping[str, JaggedTensor]) -> "KeyedJaggedTensor":
        """From a `JaggedTensor` for each feature. They must have as many bags each."""
        if not jt_dict:
            return KeyedJaggedTensor.empty()
        strides = {key: jagged.lengths().numel() for key, jagged in jt_dict.items()}
        if len(set(strides.values())) > 1:
            raise InputError(f"every feature needs the same batch size, but these differ: {strides}")
        return _join(list(jt_dict), list(jt_dict.values()), max(strides.values()))

    @staticmethod
    def from_dict(features: Mapping[str, Tensor | JaggedTensor]) -> "KeyedJaggedTensor":
        """Each feature is a `JaggedTensor`, ids [samples] in bags of one, or ids [samples, ids in a bag]."""
        return KeyedJaggedTensor.from_jt_dict({key: _as_jagged(key, ids) for key, ids in features.items()})

    @staticmethod
    def concat(kjt_list: Sequence["KeyedJaggedTensor"]) -> "KeyedJaggedTensor":
        """The keys of several tensors, which describe the same samples."""
        strides = [kjt.stride() for kjt in kjt_list]
        if len(set(strides)) != 1:
            raise InputError(f"concat needs one or more tensors of the same batch size, not of {strides}")
        return _join([key for kjt in kjt_list for key in kjt._keys], kjt_list, strides[0])

    @staticmethod
    def empty(
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        values_dtype: torch.dtype | None = None,
        weights_dtype: torch.dtype | None = None,
        lengths_dtype: torch.dtype = torch.int32,
    ) -> "KeyedJaggedTensor":
        """One with no keys and no samples."""
        parts = no_bags(is_weighted, device, values_dtype, weights_dtype, lengths_dtype)
        return KeyedJaggedTensor([], **parts, stride=0)

    @staticmethod
    def empty_like(kjt: "KeyedJaggedTensor", device: torch.device | str | None = None) -> "KeyedJaggedTensor":
        """No keys, with the same types and batch size.

        With `device`, it has the same keys and unfilled tensors of the same shapes, for `copy_`.
        """
        return KeyedJaggedTensor(
            [] if device is None else kjt._keys, **kjt._empty_parts(device), stride=kjt.stride()
        )

    def copy_(self, kjt: "KeyedJaggedTensor", non_blocking: bool = False) -> "KeyedJaggedTensor":
        """Overwrite the tensors with those of `kjt`. Raises an `InputError` if keys or shapes differ."""
        if kjt.keys() != self._keys:
            raise InputError(f"copy_ cannot put the features {kjt.keys()} into {self._keys}")
        self._copy_parts(kjt, non_blocking)
        self._length_per_key, self._offset_per_key = kjt.length_per_key_or_none(), None
        return self

    def stride(self) -> int:
        """The batch size."""
        if self._stride is None:
            self._stride = self._bags() // len(self._keys) if self._keys else 0
        return self._stride

    def _unpacked(self) -> tuple[list[str], int, Tensor, Tensor | None, Tensor, Tensor | None]:
        """The keys, stride, values, weights, lengths and offsets, in one call."""
        lengths = self.lengths() if self._lengths is None else self._lengths
        if self._stride is None:
            self._stride = lengths.numel() // len(self._keys) if self._keys else 0
        return self._keys, self._stride, self._values, self._weights, lengths, self._offsets

    def _bags(self) -> int:
        return max(self.offsets().numel() - 1, 0) if self._lengths is None else self._lengths.numel()

    def stride_per_key(self) -> list[int]:
        """The batch size, once for each key."""
        return [self.stride()] * len(self._keys)

    def lengths_offset_per_key(self) -> list[int]:
        """Where each key's lengths start, and then where the last end."""
        return list(accumulate(self.stride_per_key(), initial=0))

    def length_per_key(self) -> list[int]:
        """How many values each key has. Meta tensors hold no lengths, so there every key has none."""
        if self._length_per_key is None:
            keys, stride = len(self._keys), self.stride()
            if self._bags() != keys * stride:
                raise InputError(
                    f"{self._bags()} lengths cannot be {stride} bags for each of the features {self._keys}: "
                    "give one length for every feature of every sample"
                )
            lengths = self.lengths().reshape(keys, stride)
            self._length_per_key = [0] * keys if lengths.is_meta else lengths.sum(1).tolist()
        return self._length_per_key

    def length_per_key_or_none(self) -> list[int] | None:
        """`length_per_key`, if it is known without asking the device."""
        return self._length_per_key

    def offset_per_key(self) -> list[int]:
        """Where each key's values start, and then where the last end."""
        if self._offset_per_key is None:
            self._offset_per_key = list(accumulate(self.length_per_key(), initial=0))
        return self._offset_per_key

    def offset_per_key_or_none(self) -> list[int] | None:
        """`offset_per_key`, if it has been given or worked out."""
        return self._offset_per_key

    def sync(self) -> "KeyedJaggedTensor":
        """Work out the per-key sizes now, which waits for the device."""
        self.offset_per_key()
        return self

    def unsync(self) -> "KeyedJaggedTensor":
        """Forget the per-key sizes."""
        self._length_per_key = self._offset_per_key = None
        return self

    def _slice(self, first: int, stop: int) -> dict[str, Any]:
        """Constructor arguments that view the keys from `first` up to `stop`."""
        starts, stride = self.offset_per_key(), self.stride()
        if starts[-1] != len(self._values) and not self._values.is_meta:
            raise InputError(
                f"the lengths of the features {self._keys} add up to {starts[-1]}, "
                f"but there are {len(self._values)} values"
            )
        own = slice(starts[first], starts[stop])
        return {
            "values": self._values[own],
            "weights": None if self._weights is None else self._weights[own],
            "lengths": self.lengths().flatten()[first * stride : stop * stride],
        }

    def __getitem__(self, key: str) -> JaggedTensor:
        index = self._index(key)
        return JaggedTensor(**self._slice(index, index + 1))

    def to_dict(self) -> dict[str, JaggedTensor]:
        """A `JaggedTensor` view of each feature."""
        return {key: self[key] for key in self._keys}

    def split(self, segments: Sequence[int]) -> list["KeyedJaggedTensor"]:
        """Views of consecutive runs of keys, `segments[i]` keys in each."""
        if min(segments, default=0) < 0 or sum(segments) > len(self._keys):
            raise InputError(f"{len(self._keys)} keys cannot be split into runs of {list(segments)}")
        return [
            KeyedJaggedTensor(
                self._keys[first:stop],
                **self._slice(first, stop),
                stride=self.stride(),
                length_per_key=self.length_per_key()[first:stop],
            )
            for first, stop in pairwise(accumulate(segments, initial=0))
        ]

    def permute(self, indices: Sequence[int], indices_tensor: Tensor | None = None) -> "KeyedJaggedTensor":
        """The keys at `indices`, which may repeat or omit some. `indices_tensor` is not needed."""
        for index in indices:
            if not 0 <= index < len(self._keys):
                raise InputError(f"cannot permute by {index}: it is not a position among {self._keys}")
        runs = [(index, index + 1) for index in indices] or [(0, 0)]
        parts = [JaggedBase(**self._slice(*run)) for run in runs]
        permuted = _join([self._keys[index] for index in indices], parts, self.stride())
        permuted._length_per_key = [self.length_per_key()[index] for index in indices]
        return permuted

    def flatten_lengths(self) -> "KeyedJaggedTensor":
        """The same bags, with the lengths as a vector."""
        return self._with({**self._parts(), "lengths": self.lengths().flatten()})

    def _with(self, parts: dict[str, Any]) -> "KeyedJaggedTensor":
        return KeyedJaggedTensor(
            self._keys, **parts, stride=self._stride, length_per_key=self._length_per_key
        )

    def to(
        self, device: torch.device | str, non_blocking: bool = False, dtype: torch.dtype | None = None
    ) -> "KeyedJaggedTensor":
        """A new object on `device`. `dtype` is that of the weights."""
        parts = self._map(lambda part: part.to(device, non_blocking=non_blocking))
        if dtype is not None and self._weights is not None:
            parts["weights"] = self._weights.to(device, dtype, non_blocking=non_blocking)
        return self._with(parts)

    def pin_memory(self) -> "KeyedJaggedTensor":
        """A copy in pinned host memory."""
        return self._with(self._map(Tensor.pin_memory))

    def __repr__(self) -> str:
        return f"KeyedJaggedTensor(keys={self._keys}, {self._describe()})"


def _as_jagged(key: str, ids: Tensor | JaggedTensor) -> JaggedTensor:
    if isinstance(ids, JaggedTensor):
        return ids
    if not isinstance(ids, Tensor) or ids.dim() not in (1, 2) or ids.is_floating_point():
        given = f"{ids.dtype} {list(ids.shape)}" if isinstance(ids, Tensor) else type(ids).__name__
        raise InputError(
            f"feature {key!r} must be a JaggedTensor, or integers [samples] or [samples, ids], not {given}"
        )
    length = ids.shape[1] if ids.dim() == 2 else 1
    return JaggedTensor(ids.flatten(), lengths=torch.full(ids.shape[:1], length, device=ids.device))


def _join(keys: list[str], parts: Sequence[JaggedBase], stride: int) -> KeyedJaggedTensor:
    weighted = {part.weights_or_none() is not None for part in parts}
    if len(weighted) > 1:
        raise InputError(f"only some of the features {keys} have weights; give the others weights of 1")
    return KeyedJaggedTensor(
        keys,
        torch.cat([part.values() for part in parts]),
        torch.cat([part.weights() for part in parts]) if True in weighted else None,
        torch.cat([part.lengths().flatten() for part in parts]),
        stride=stride,
    )

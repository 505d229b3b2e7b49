"""The names, types and shapes of a model's inputs and outputs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.dtypes import get_dtype
from tensorkiln.loader.abi import SignatureData

Shape = tuple[int, ...]


def format_shape(shape: tuple[int | None, ...] | None) -> str:
    return "[*]" if shape is None else f"[{','.join('?' if extent is None else str(extent) for extent in shape)}]"


class TensorInfo(NamedTuple):
    """An input or an output. A quantized one represents `scale * (stored - zero_point)`."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None  # None is a dynamic dimension, or an unknown rank
    scales: tuple[float, ...] = ()
    zero_points: tuple[int, ...] = ()
    axis: int | None = None  # the axis of per-axis quantization

    def __repr__(self) -> str:
        scale = f" (scale {self.scales[0]:.6g}, zero point {self.zero_points[0]})" if len(self.scales) == 1 else ""
        return f"{self.name}: {self.dtype}{format_shape(self.shape)}{scale}"

    @property
    def static_shape(self) -> Shape | None:
        if self.shape is None or None in self.shape:
            return None
        return tuple(extent or 0 for extent in self.shape)

    @property
    def nbytes(self) -> int:
        """Requires a static shape."""
        return math.prod(self.static_shape or ()) * self.dtype.itemsize

    def accepts_shape(self, shape: tuple[int | None, ...]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            None in pair or pair[0] == pair[1] for pair in zip(self.shape, shape, strict=True)
        )

    @classmethod
    def from_metadata(cls, metadata: Sequence[Any]) -> TensorInfo:
        name, dtype, shape, scales, zero_points, axis = metadata
        extents = None if shape is None else tuple(shape)
        return cls(name, get_dtype(dtype), extents, tuple(scales), tuple(zero_points), axis)

    def to_metadata(self) -> list[Any]:
        return [self.name, self.dtype.name, *self[2:]]


class Signature(NamedTuple):
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]

    @classmethod
    def from_metadata(cls, metadata: SignatureData) -> Signature:
        return cls(*(tuple(map(TensorInfo.from_metadata, infos)) for infos in metadata))

    def to_metadata(self) -> SignatureData:
        return [[info.to_metadata() for info in infos] for infos in self]

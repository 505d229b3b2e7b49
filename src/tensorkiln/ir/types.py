"""Types. All are immutable and compare by value."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from tensorkiln.dtypes import get_dtype

Array = npt.NDArray[Any]
Shape = tuple[int, ...]
PartialShape = tuple[int | None, ...]


class Type:
    """The base of all types. `str` returns a type's MLIR assembly format."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, eq=False, repr=False)
class Scalar(Type):
    """A numeric type. There is one instance per name, so scalars compare by identity."""

    name: str
    kind: str  # as in NumPy: b(oolean), i(nteger), u(nsigned), f(loat) or c(omplex)
    bits: int
    dtype_name: str

    def __str__(self) -> str:
        return self.name

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """Resolved lazily, because the types that NumPy lacks are slow to import."""
        return get_dtype(self.dtype_name)

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @property
    def size(self) -> int:
        """The size of one element in bytes."""
        return (self.bits + 7) // 8

    @property
    def float_format(self) -> Any:
        """As NumPy's `finfo`, which lacks bf16."""
        if self is not BF16:
            return np.finfo(self.dtype)
        import ml_dtypes

        return ml_dtypes.finfo(self.dtype)  # type: ignore[no-untyped-call]

    @property
    def arithmetic(self) -> Scalar:
        """The type to compute in: this one, unless it is a 16-bit float or a sub-byte integer."""
        if self.is_float and self.bits < 32:
            return F32
        return get_integer_type(8, self.kind == "i") if self.is_integer and self.bits < 8 else self

    @property
    def limits(self) -> tuple[Any, Any]:
        """The minimum and maximum values, which for floats are the infinities."""
        if self.is_float:
            return -np.inf, np.inf
        low = -(1 << self.bits - 1) if self.kind == "i" else 0
        return low, low + (1 << self.bits) - 1


SCALARS: dict[str, Scalar] = {}
_BY_DTYPE: dict[str, Scalar] = {}


def _declare_scalar(name: str, kind: str, bits: int, dtype: str) -> Scalar:
    SCALARS[name] = declared = Scalar(name, kind, bits, dtype)
    _BY_DTYPE.setdefault(dtype, declared)
    return declared


BOOL = _declare_scalar("i1", "b", 1, "bool")
I2, I4 = _declare_scalar("i2", "i", 2, "int2"), _declare_scalar("i4", "i", 4, "int4")
U2, U4 = _declare_scalar("ui2", "u", 2, "uint2"), _declare_scalar("ui4", "u", 4, "uint4")
I8, I16, I32, I64 = (_declare_scalar(f"i{bits}", "i", bits, f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (_declare_scalar(f"ui{bits}", "u", bits, f"uint{bits}") for bits in (8, 16, 32, 64))
F16, F32, F64 = (_declare_scalar(f"f{bits}", "f", bits, f"float{bits}") for bits in (16, 32, 64))
BF16 = _declare_scalar("bf16", "f", 16, "bfloat16")
C64, C128 = (
    _declare_scalar("complex<f32>", "c", 64, "complex64"),
    _declare_scalar("complex<f64>", "c", 128, "complex128"),
)
INDEX = _declare_scalar("index", "i", 64, "int64")  # in kernels, as wide as the target's pointers


def get_scalar_type(dtype: npt.DTypeLike) -> Scalar:
    return _lookup_scalar_type(np.dtype(dtype))


@functools.cache
def _lookup_scalar_type(dtype: np.dtype[Any]) -> Scalar:
    return _BY_DTYPE[dtype.name if dtype.isnative else dtype.str]


def get_integer_type(bits: int, signed: bool = True) -> Scalar:
    return SCALARS[f"i{bits}" if signed else f"ui{bits}"]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Quantized(Type):
    """An integer that represents `scale * (stored - zero_point)`.

    `scales` (float64) and `zero_points` (int64) have one shape: a scalar for the entire tensor, a vector along
    `axis`, or the tensor's rank with one entry per block, where `blocks` lists (axis, block size) pairs.
    """

    storage: Scalar
    scales: Array
    zero_points: Array
    axis: int | None = None
    blocks: tuple[tuple[int, int], ...] = ()
    bounds: tuple[int, int] | None = None  # where narrower than the storage type's
    expressed: Scalar = F32

    @property
    def scale(self) -> float:
        return float(self.scales.flat[0])

    @property
    def zero_point(self) -> int:
        return int(self.zero_points.flat[0])

    def _get_key(self) -> tuple[object, ...]:
        parameters = self.scales.tobytes(), self.zero_points.tobytes()
        return self.storage, self.expressed, self.axis, self.blocks, self.bounds, parameters

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Quantized) and self._get_key() == other._get_key())

    def __hash__(self) -> int:
        return hash(self._get_key())

    def __str__(self) -> str:
        def format_parameters(scales: Array, zero_points: Array) -> str:
            if scales.ndim:
                return "{" + ",".join(map(format_parameters, scales, zero_points)) + "}"
            return np.format_float_scientific(float(scales), trim="0") + (f":{zero_points}" if zero_points else "")

        storage = f"{self.storage.kind}{self.storage.bits}" + ("<{}:{}>".format(*self.bounds) if self.bounds else "")
        axis_suffix = "" if self.axis is None else f":{self.axis}"
        if self.blocks:
            axis_suffix = ":{" + ", ".join(f"{axis}:{size}" for axis, size in self.blocks) + "}"
        parameters = format_parameters(self.scales, self.zero_points)
        return f"!quant.uniform<{storage}:{self.expressed}{axis_suffix}, {parameters}>"


def make_quantized_type(
    storage: Scalar, scales: npt.ArrayLike, zero_points: npt.ArrayLike = 0, **fields: Any
) -> Quantized:
    float64_scales = np.asarray(scales, np.float64)
    return Quantized(
        storage, float64_scales, np.broadcast_to(np.asarray(zero_points, np.int64), float64_scales.shape), **fields
    )


@dataclass(frozen=True, slots=True, repr=False)
class Tensor(Type):
    shape: PartialShape | None  # None is an unknown rank, and a None entry a dynamic dimension
    element: Type

    def __str__(self) -> str:
        extents = ["*"] if self.shape is None else ["?" if extent is None else str(extent) for extent in self.shape]
        return f"tensor<{'x'.join([*extents, str(self.element)])}>"

    @property
    def is_static(self) -> bool:
        return self.shape is not None and None not in self.shape


def tensor(shape: Iterable[int | None], element: Type) -> Tensor:
    return Tensor(tuple([None if extent is None else int(extent) for extent in shape]), element)


def get_tensor_type(array: Array) -> Tensor:
    return Tensor(array.shape, get_scalar_type(array.dtype))


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Vector(Type):
    """A kernel's SIMD type. `vector` interns the instances."""

    lanes: int
    element: Scalar

    def __str__(self) -> str:
        return f"vector<{self.lanes}x{self.element}>"


@functools.cache
def vector(lanes: int, element: Scalar, /) -> Vector | Scalar:
    """Returns `element` itself if `lanes` is 1."""
    return Vector(lanes, element) if lanes > 1 else element


@dataclass(frozen=True, slots=True, repr=False)
class Function(Type):
    inputs: tuple[Type, ...]
    results: tuple[Type, ...]

    def __str__(self) -> str:
        inputs, results = (", ".join(map(str, types)) for types in (self.inputs, self.results))
        omit_parentheses = len(self.results) == 1 and not isinstance(self.results[0], Function)
        return f"({inputs}) -> " + (results if omit_parentheses else f"({results})")


@dataclass(frozen=True, slots=True, repr=False)
class Opaque(Type):
    """Any other type, by its name and the types in its angle brackets: `!tf_type.resource<tensor<f32>>`."""

    name: str
    parameters: tuple[Type, ...] = ()

    def __str__(self) -> str:
        return self.name + (f"<{', '.join(map(str, self.parameters))}>" if self.parameters else "")


NONE = Opaque("none")  # the type of an optional operand that is absent


def get_storage_type(element: Type) -> Scalar | None:
    """Returns the scalar type that `element` is stored as, or None if it is not numeric."""
    if isinstance(element, Quantized):
        return element.storage
    return element if isinstance(element, Scalar) else None

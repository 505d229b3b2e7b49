"""Arithmetic on shapes with dynamic dimensions, and reading the operands that hold shapes or axes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from tensorkiln.analysis.tensorflow import infer_partial_constant
from tensorkiln.dialects.stablehlo.hlo import normalize_axis
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Value
from tensorkiln.ir.types import PartialShape

Extent = int | None
Extents = Iterable[Extent]


class UnresolvedShapeError(Exception):
    """A required rank, dimension or operand value is unknown. It may be known once shapes are static."""


def get_shape(x: Value) -> PartialShape:
    if x.partial_shape is None:
        raise UnresolvedShapeError
    return x.partial_shape


def get_rank(x: Value) -> int:
    return len(get_shape(x))


def get_partial_ints(value: Value) -> PartialShape:
    """Returns the elements of an integer operand, with None for unknown ones. Their count must be known."""
    if (entries := infer_partial_constant(value)) is None:
        raise UnresolvedShapeError
    return entries


def get_single_entry(value: Value) -> Extent:
    entries = get_partial_ints(value)
    require(len(entries) == 1, f"expected one integer, got {value.type}")
    return entries[0]


def get_dimension(x: Value, axis: int) -> Extent:
    return get_shape(x)[normalize_axis(get_rank(x), axis)]


def zip_dimensions(values: Sequence[Value]) -> Iterable[PartialShape]:
    """For each axis, the dimensions of all `values`, which must have one rank."""
    shapes = list(map(get_shape, values))
    require(len(set(map(len, shapes))) == 1, f"the operands must have one rank, got the shapes {shapes}")
    return zip(*shapes, strict=True)


def require_static(extents: Extents) -> tuple[int, ...]:
    entries = tuple(extents)
    if None in entries:
        raise UnresolvedShapeError
    return tuple(extent for extent in entries if extent is not None)


def get_constant_ints(value: Value) -> tuple[int, ...]:
    if value.constant is None:
        return require_static(get_partial_ints(value))
    require(value.scalar.kind in "biu", f"expected integers, got {value.type}")
    return tuple(map(int, value.constant.flat))


def get_constant_int(value: Value) -> int:
    entries = get_constant_ints(value)
    require(len(entries) == 1, f"expected one integer, got {value.type}")
    return entries[0]


def multiply_extents(*extents: Extent) -> Extent:
    return None if None in extents else math.prod(require_static(extents))


def sum_extents(*extents: Extent) -> Extent:
    return None if None in extents else sum(require_static(extents))


def divide_extent(extent: Extent, divisor: Extent) -> Extent:
    if extent is None or divisor is None:
        return None
    require(divisor > 0 and not extent % divisor, f"{extent} is not a multiple of {divisor}")
    return extent // divisor


def unify_extents(*extents: Extent) -> Extent:
    static_extents = {extent for extent in extents if extent is not None}
    require(len(static_extents) < 2, f"the extents {sorted(static_extents)} differ")
    return static_extents.pop() if static_extents else None


def broadcast_partial_shapes(*shapes: PartialShape) -> PartialShape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(1 if set(column) == {1} else unify_extents(*(n for n in column if n != 1)) for column in columns)


def replace_axis(shape: Sequence[Any], axis: int, *extents: Any) -> tuple[Any, ...]:
    axis = normalize_axis(len(shape), axis)
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def insert_axis(shape: Sequence[Any], axis: int, extent: Any) -> tuple[Any, ...]:
    axis = normalize_axis(len(shape) + 1, axis)
    return (*shape[:axis], extent, *shape[axis:])

"""A NumPy-style StableHLO builder: operands broadcast, numbers become constants, axes may be negative.

Python's operators on tensor values dispatch here too, so a lowering can write `(x - zero_point) * scale`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorkiln.dialects.stablehlo.shapes import get_other_axes, require
from tensorkiln.ir import Region, Value, build_region, build_value, create_op
from tensorkiln.ir.arrays import broadcast_shapes
from tensorkiln.ir.operators import ALGEBRAS, Algebra
from tensorkiln.ir.types import I32, Array, Scalar, Tensor, Type, get_scalar_type, get_tensor_type, tensor

Operand = Value | Array | np.generic | float | int | bool
Body = Callable[..., Value | Sequence[Value]]
DIRECTIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")


def constant(value: Any, element: Scalar | None = None, shape: Sequence[int] | None = None) -> Value:
    array = np.asarray(value)
    array = array if element is None else array.astype(element.dtype, copy=False)
    if shape is not None:
        require(broadcast_shapes(array.shape, shape) == tuple(shape), f"cannot broadcast {array.shape} to {shape}")
        require(math.prod(filter(None, shape)) * array.itemsize < 2**63, f"the shape {shape} overflows 64 bits")
        array = np.broadcast_to(array, tuple(shape))
    return build_value("stablehlo.constant", type=get_tensor_type(array), value=array)


def full_like(x: Value, value: Any) -> Value:
    return constant(value, x.scalar, x.shape)


def iota(shape: Sequence[int], axis: int, element: Scalar = I32) -> Value:
    return build_checked("iota", [], tensor(shape, element), iota_dimension=normalize_axis(len(shape), axis))


def normalize_axis(rank: int, axis: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def to_ints(values: Iterable[Any]) -> tuple[int, ...]:
    return tuple(int(value) for value in values)


def build_checked(name: str, operands: Sequence[Value], type: Type, /, **attributes: Any) -> Value:
    """Builds an op with the result type `type`, which the op's shape function validates and completes."""
    op = create_op(name if "." in name else f"stablehlo.{name}", operands, [type], attributes)
    assert op.definition.infer
    inferred = op.definition.infer(op)
    assert isinstance(inferred, Type)
    op.result.type = inferred
    return op.result


# Elementwise ops.


def broadcast_operands(*operands: Operand) -> list[Value]:
    """Broadcasts `operands` to one shape. Numbers and arrays take the element type of the last `Value`."""
    element = next(x.scalar for x in reversed(operands) if isinstance(x, Value))
    shape = broadcast_shapes(*(x.shape if isinstance(x, Value) else np.shape(x) for x in operands))
    return [broadcast_to(x, shape) if isinstance(x, Value) else constant(x, element, shape) for x in operands]


def apply_op(name: str, /, *operands: Operand, **attributes: Any) -> Value:
    """Builds the elementwise op `name` (qualified, if it is not StableHLO's), or a comparison for a direction."""
    values = broadcast_operands(*operands)
    if name in DIRECTIONS:
        return build_value("stablehlo.compare", *values, comparison_direction=name, **attributes)
    if name == "shift_right":
        name = "shift_right_arithmetic" if values[0].scalar.kind == "i" else "shift_right_logical"
    return build_value(name if "." in name else f"stablehlo.{name}", *values, **attributes)


ALGEBRAS[Tensor] = Algebra(apply_op, lambda number, like: full_like(like, number))


def maximum(x: Operand, y: Operand) -> Value:
    return apply_op("maximum", x, y)


def minimum(x: Operand, y: Operand) -> Value:
    return apply_op("minimum", x, y)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def select(predicate: Value, on_true: Operand, on_false: Operand) -> Value:
    """At least one of `on_true` and `on_false` must be a `Value`."""
    return apply_op("select", predicate, *broadcast_operands(on_true, on_false))


def convert(x: Value, element: Scalar) -> Value:
    return x if x.element is element else build_checked("convert", [x], Tensor(x.shape, element))


def bitcast(x: Value, element: Scalar) -> Value:
    """A narrower `element` appends an axis, and a wider one removes the last axis."""
    ratio = x.scalar.bits // element.bits
    shape = x.shape if x.scalar.bits == element.bits else (*x.shape, ratio) if ratio else x.shape[:-1]
    return x if x.element is element else build_checked("bitcast_convert", [x], Tensor(shape, element))


def requantize(x: Value, multiplier: Any, shift: Any, rounding: str = "double") -> Value:
    parameters = [constant(parameter, I32, x.shape) for parameter in (multiplier, shift)]
    return build_value("tk.requantize", x, *parameters, rounding=rounding)


def lookup(x: Value, table: Array) -> Value:
    return build_value("tk.lookup", x, type=Tensor(x.shape, get_scalar_type(table.dtype)), table=table)


def check(condition: Value, message: str) -> None:
    create_op("tk.check", [condition], attributes={"message": message})


def prefix(x: Value, axis: int, used: Value) -> Value:
    return build_value("tk.prefix", x, used, axis=axis)


# Data movement.


def reshape(x: Value, shape: Iterable[int]) -> Value:
    """One extent may be -1."""
    extents = list(to_ints(shape))
    if extents.count(-1) == 1:
        extents[extents.index(-1)] = x.size // max(1, -math.prod(extents))
    return x if tuple(extents) == x.shape else build_checked("reshape", [x], tensor(extents, x.element))


def expand_dims(x: Value, axis: int) -> Value:
    axis = normalize_axis(x.rank + 1, axis)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def broadcast_to(x: Value, shape: Iterable[int], axes: Iterable[int] | None = None) -> Value:
    """`axes` maps each axis of `x` to an axis of `shape`; the default is the trailing axes."""
    target = to_ints(shape)
    dimensions = to_ints(range(len(target) - x.rank, len(target)) if axes is None else axes)
    if target == x.shape and dimensions == tuple(range(x.rank)):
        return x
    return build_checked("broadcast_in_dim", [x], Tensor(target, x.element), broadcast_dimensions=dimensions)


def transpose(x: Value, permutation: Iterable[int]) -> Value:
    axes = tuple(normalize_axis(x.rank, axis) for axis in permutation)
    return x if axes == tuple(range(x.rank)) else build_value("stablehlo.transpose", x, permutation=axes)


def reverse(x: Value, axes: Iterable[int]) -> Value:
    return build_value("stablehlo.reverse", x, dimensions=tuple(normalize_axis(x.rank, axis) for axis in axes))


def slice(x: Value, starts: Iterable[int], limits: Iterable[int], strides: Iterable[int] | None = None) -> Value:
    steps = (1,) * x.rank if strides is None else to_ints(strides)
    return build_value(
        "stablehlo.slice", x, start_indices=to_ints(starts), limit_indices=to_ints(limits), strides=steps
    )


def slice_axis(x: Value, axis: int, start: int, limit: int, stride: int = 1) -> Value:
    ranges = [(0, extent, 1) for extent in x.shape]
    ranges[normalize_axis(x.rank, axis)] = start, limit, stride
    return slice(x, *zip(*ranges, strict=True))


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    return build_value("stablehlo.concatenate", *parts, dimension=normalize_axis(parts[0].rank, axis))


def pad(
    x: Value, edges: Iterable[Sequence[int]], padding_value: Operand = 0, interior: Iterable[int] | None = None
) -> Value:
    """`edges` holds a (low, high) pair per axis."""
    pairs = list(edges)
    return build_value(
        "stablehlo.pad",
        x,
        padding_value if isinstance(padding_value, Value) else constant(padding_value, x.scalar),
        edge_padding_low=to_ints(low for low, _ in pairs),
        edge_padding_high=to_ints(high for _, high in pairs),
        interior_padding=(0,) * x.rank if interior is None else to_ints(interior),
    )


def _convert_starts(starts: Sequence[Value | int]) -> list[Value]:
    element = next((start.scalar for start in starts if isinstance(start, Value)), I32)
    return [convert(start, element) if isinstance(start, Value) else constant(start, element) for start in starts]


def dynamic_slice(x: Value, starts: Sequence[Value | int], sizes: Iterable[int]) -> Value:
    return build_value("stablehlo.dynamic_slice", x, *_convert_starts(starts), slice_sizes=to_ints(sizes))


def dynamic_update_slice(x: Value, update: Value, starts: Sequence[Value | int]) -> Value:
    return build_value("stablehlo.dynamic_update_slice", x, update, *_convert_starts(starts))


def take(x: Value, indices: Value, axis: int, batch_axes: int = 0) -> Value:
    """NumPy's `take`, with indices clamped. The first `batch_axes` axes of `x` and `indices` are batching axes."""
    axis, batch = normalize_axis(x.rank, axis), tuple(range(batch_axes))
    trailing_start = axis + indices.rank - batch_axes
    return build_value(
        "stablehlo.gather",
        x,
        indices,
        offset_dims=(*range(batch_axes, axis), *range(trailing_start, trailing_start + x.rank - axis - 1)),
        collapsed_slice_dims=(axis,),
        operand_batching_dims=batch,
        start_indices_batching_dims=batch,
        start_index_map=(axis,),
        index_vector_dim=indices.rank,
        slice_sizes=tuple(min(n, 1) if i == axis or i in batch else n for i, n in enumerate(x.shape)),
    )


# Reductions and contractions.


def build_body(types: Iterable[Type], body_builder: Body) -> Region:
    return build_region(types, body_builder, "stablehlo.return")


def build_scalar_body(elements: Iterable[Type], body_builder: Body | str) -> Region:
    """Builds a region over scalars. `body_builder` is an op name, or a function of the block arguments."""
    types = [Tensor((), element) for element in elements]
    return build_body(
        types,
        (lambda *arguments: apply_op(body_builder, *arguments)) if isinstance(body_builder, str) else body_builder,
    )


def get_identity(combiner: str, element: Scalar) -> Any:
    low, high = (None, None) if element.kind == "c" else element.limits
    all_bits = high if element.kind in "bu" else -1
    return {"add": 0, "or": 0, "xor": 0, "multiply": 1, "and": all_bits, "maximum": low, "minimum": high}[combiner]


def reduce(x: Value, axes: Iterable[int], combiner: str = "add", keep_axes: bool = False) -> Value:
    reduced = tuple(sorted({normalize_axis(x.rank, axis) for axis in axes}))
    operands = [x, constant(get_identity(combiner, x.scalar), x.scalar)]
    combine = build_scalar_body([x.element] * 2, combiner)
    result = create_op("stablehlo.reduce", operands, None, {"dimensions": reduced}, [combine]).result
    return reshape(result, (1 if axis in reduced else n for axis, n in enumerate(x.shape))) if keep_axes else result


def reduce_window(x: Value, combiner: str, sizes: Iterable[int], **window: Any) -> Value:
    operands = [x, constant(get_identity(combiner, x.scalar), x.scalar)]
    attributes = {"window_dimensions": to_ints(sizes), **window}
    return create_op(
        "stablehlo.reduce_window", operands, None, attributes, [build_scalar_body([x.element] * 2, combiner)]
    ).result


def sort(operands: Sequence[Value], axis: int, precedes: Body) -> Sequence[Value]:
    """A stable sort. `precedes` receives two scalars of each operand, in operand order."""
    comparator = build_scalar_body([x.element for x in operands for _ in range(2)], precedes)
    attributes = {"dimension": normalize_axis(operands[0].rank, axis), "is_stable": True}
    return create_op("stablehlo.sort", operands, None, attributes, [comparator]).results


def _build_contraction(
    names: tuple[str, str],
    operands: list[Value],
    result_element: Scalar | None,
    zero_points: Sequence[int],
    **attributes: Any,
) -> Value:
    is_unquantized = not any(zero_points) and operands[0].element == operands[1].element
    if not is_unquantized:
        attributes.update(lhs_zero_point=int(zero_points[0]), rhs_zero_point=int(zero_points[1]))
    return build_checked(
        names[not is_unquantized], operands, Tensor(None, result_element or operands[0].element), **attributes
    )


def dot(
    lhs: Value,
    rhs: Value,
    contracting: tuple[Sequence[int], Sequence[int]],
    batch: tuple[Sequence[int], Sequence[int]] = ((), ()),
    result_element: Scalar | None = None,
    zero_points: Sequence[int] = (0, 0),
) -> Value:
    """The result has the batch axes, then the other axes of lhs, then those of rhs."""
    axes = {
        f"{operand_name}_{role}_dimensions": tuple(normalize_axis(x.rank, axis) for axis in group)
        for role, groups in (("contracting", contracting), ("batching", batch))
        for operand_name, x, group in zip(("lhs", "rhs"), (lhs, rhs), groups, strict=True)
    }
    return _build_contraction(("dot_general", "tk.quantized_dot"), [lhs, rhs], result_element, zero_points, **axes)


def convolution(
    x: Value,
    kernel: Value,
    result_element: Scalar | None = None,
    zero_points: Sequence[int] = (0, 0),
    is_sparse: bool = False,
    **window: Any,
) -> Value:
    """Channels-last layout: x is (batch, spatial..., feature) and the kernel (spatial..., input, output)."""
    last = x.rank - 1
    activations = (0, last, *range(1, last))
    weights = (last, last - 1, *get_other_axes(x.rank, (last, last - 1)))
    layouts = {"input_layout": activations, "kernel_layout": weights, "output_layout": activations}
    names = "tk.sparse_convolution" if is_sparse else "convolution", "tk.quantized_convolution"
    return _build_contraction(names, [x, kernel], result_element, zero_points, **layouts, **window)


# Control flow.


def while_loop(carried: Sequence[Value], condition: Body, step: Body) -> Sequence[Value]:
    types = [value.type for value in carried]
    return create_op(
        "stablehlo.while", carried, None, None, [build_body(types, condition), build_body(types, step)]
    ).results


def counted_loop(count: Value | int, carried: Sequence[Value], step: Body) -> Sequence[Value]:
    """`step` receives an i32 induction variable and the carried values, and returns the next carried values."""

    def build_iteration(counter: Value, *values: Value) -> list[Value]:
        results = step(counter, *values)
        return [counter + 1, *([results] if isinstance(results, Value) else results)]

    return while_loop([constant(0, I32), *carried], lambda counter, *_: counter < count, build_iteration)[1:]


def branch(predicate: Value, on_true: Body, on_false: Body) -> Sequence[Value]:
    return create_op(
        "stablehlo.if", [predicate], None, None, [build_body((), on_true), build_body((), on_false)]
    ).results

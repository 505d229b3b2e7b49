"""A NumPy-style builder of typed `tfl` ops that supports dynamic dimensions.

Numbers become constants of the other operands' type. Constant shape arithmetic is folded as it is built, and so are
transposes and reshapes of constants, so an extent is a scalar value whether it is dynamic or static.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.analysis.tensorflow import infer_constant, infer_partial_constant
from tensorkiln.dialects import tf, tfl
from tensorkiln.dialects.stablehlo.hlo import normalize_axis
from tensorkiln.dialects.stablehlo.shapes import get_other_axes, require
from tensorkiln.dialects.tfl.dimensions import (
    get_dimension,
    get_rank,
    get_shape,
    insert_axis,
    replace_axis,
    require_static,
)
from tensorkiln.dialects.tfl.shapes import resolve_reshape
from tensorkiln.ir import Value, build_region, create_op
from tensorkiln.ir.types import I32, I64, Scalar, Tensor, Type

Index = Value | int


def constant(value: Any, element: Scalar | None = None) -> Value:
    array = np.asarray(value)
    return tfl.constant(array if element is None else array.astype(element.dtype, copy=False))


def build_results(
    name: str, operands: Sequence[Value], elements: Sequence[Type], /, **attributes: Any
) -> Sequence[Value]:
    """Builds a `tfl` op, or an elementwise `tf` op by its qualified name, and returns its results."""
    op = create_op(name if "." in name else f"tfl.{name}", operands, [Tensor(None, e) for e in elements], attributes)
    for result, type in zip(op.results, tfl.infer_result_types(op), strict=True):
        result.type = type
    return [result if (array := infer_constant(result)) is None else constant(array) for result in op.results]


def _infer_result_element(name: str, operands: Sequence[Value], attributes: Mapping[str, Any]) -> Type:
    elements = [operand.element for operand in operands]
    if name in tf.RESULTS:
        return tf.infer_results(name, attributes, elements)[0][1]
    rule = tfl.RESULT_ELEMENTS[name if "." in name else f"tfl.{name}"]
    if isinstance(rule, Mapping):
        require(elements[0] in rule, f"expected one of the element types {list(rule)}, got {elements[0]}")
        return rule[elements[0]]
    return elements[rule] if isinstance(rule, int) else rule


def build_op(name: str, /, *operands: Any, element: Type | None = None, **attributes: Any) -> Value:
    like = next(operand for operand in reversed(operands) if isinstance(operand, Value))
    values = [operand if isinstance(operand, Value) else constant(operand, like.scalar) for operand in operands]
    return build_results(name, values, [element or _infer_result_element(name, values, attributes)], **attributes)[0]


add, sub, mul, div = (functools.partial(build_op, name) for name in ("add", "sub", "mul", "div"))
maximum, minimum = (functools.partial(build_op, name) for name in ("maximum", "minimum"))
equal, less, less_equal = (functools.partial(build_op, name) for name in ("equal", "less", "less_equal"))
logical_and, select = (functools.partial(build_op, name) for name in ("logical_and", "select_v2"))


def clamp(x: Value, low: Any, high: Any) -> Value:
    return minimum(maximum(x, low), high)


def cast(x: Value, element: Type) -> Value:
    return x if x.element == element else build_op("cast", x, element=element)


def reduce(name: str, x: Value, axes: Iterable[int], keep_axes: bool = False) -> Value:
    reduced = sorted({normalize_axis(get_rank(x), axis) for axis in axes})
    return build_op(name, x, vector(reduced), keep_dims=keep_axes) if reduced else x


# Extents, as i32 values.


_SHAPE_OPS = ("tfl.shape", "tfl.rank", "tf.Shape", "tf.ShapeN", "tf.Size", "tf.Rank")


def _depends_on_data(value: Value) -> bool:
    """Whether `value` is computed from anything but dimensions, constants and i32 values."""
    pending, visited = [value], set()
    while pending:
        if (current := pending.pop()) in visited or current.element is I32 or current.constant is not None:
            continue
        visited.add(current)
        if current.op is None or current.op.regions or not current.op.operands:
            return True
        if current.op.name not in _SHAPE_OPS:
            pending.extend(current.op.operands)
    return False


def index(number: Index) -> Value:
    """Saturates to i32. Arithmetic on dimensions is only cast, so that shape inference can follow it."""
    if not isinstance(number, Value):
        return constant(number, I32)
    if number.element is I64 and number.constant is not None:
        return constant(np.clip(number.constant, *I32.limits), I32)
    if number.element is not I64 or not _depends_on_data(number):
        return cast(number, I32)
    if (pack_op := number.get_defining_op("tfl.pack")) and pack_op.operands[0].partial_shape == ():
        return vector(pack_op.operands)  # keeps the constant entries constant
    return cast(clamp(number, *I32.limits), I32)


def narrow_indices(indices: Value) -> Value:
    """Like `index`, but also saturates arithmetic on dimensions, which may be out of range as an index."""
    source = widening.operands[0] if (widening := indices.get_defining_op("tfl.cast")) else indices
    may_wrap = indices.element is I64 and source.element is not I32 and indices.constant is None
    return cast(clamp(indices, *I32.limits), I32) if may_wrap else index(indices)


def vector(entries: Iterable[Index]) -> Value:
    scalars = list(entries)
    if not any(isinstance(entry, Value) for entry in scalars):
        return constant(scalars, I32)
    return pack([index(entry) for entry in scalars], 0)


def extract_element(x: Value, position: int) -> Value:
    """Returns the element at `position` of the 1-D tensor `x`."""
    require(x.partial_shape is None or x.rank == 1, f"expected a vector, got {x.type}")
    if x.partial_shape and (length := x.partial_shape[0]) is not None:
        require(-length <= position < length, f"index {position} is out of range for {x.type}")
    if x.constant is not None:
        return constant(x.constant[position])
    if pack_op := x.get_defining_op("tfl.pack"):
        return pack_op.operands[position]
    bounds = (vector([bound]) for bound in (position, position + 1, 1))
    return build_op("strided_slice", x, *bounds, shrink_axis_mask=1)


def get_extent(x: Value, axis: int) -> Index:
    static_size = get_dimension(x, axis)
    return (
        extract_element(build_op("shape", x), normalize_axis(get_rank(x), axis)) if static_size is None else static_size
    )


def get_extents(x: Value) -> list[Index]:
    return [get_extent(x, axis) for axis in range(get_rank(x))]


def multiply_indices(factors: Iterable[Index]) -> Index:
    static_product, dynamic_factors = 1, []
    for factor in factors:
        if isinstance(factor, Value):
            dynamic_factors.append(factor)
        else:
            static_product *= factor
    if not dynamic_factors:
        return static_product
    dynamic_product = functools.reduce(mul, dynamic_factors)
    return dynamic_product if static_product == 1 else mul(dynamic_product, static_product)


def iota(count: Index) -> Value:
    return build_op("range", index(0), index(count), index(1))


def fill(shape: Iterable[Index], value: Any, element: Scalar) -> Value:
    return build_op("fill", vector(shape), constant(value, element))


def full_like(x: Value, value: Any) -> Value:
    return build_op("fill", build_op("shape", x), constant(value, x.scalar))


# Data movement.


def reshape(x: Value, shape: Iterable[Index]) -> Value:
    target = list(shape)
    dynamic_axes = [axis for axis, extent in enumerate(target) if isinstance(extent, Value)]
    if len(dynamic_axes) == 1 and all(isinstance(extent, Value) or extent > 0 for extent in target):
        target[dynamic_axes[0]] = -1  # needs no shape arithmetic at run time
    if tuple(None if extent == -1 else extent for extent in target) == x.partial_shape:
        return x
    operand = vector(target)
    if x.constant is not None and operand.constant is not None:
        return constant(x.constant.reshape(require_static(resolve_reshape(x, operand))))
    return build_op("reshape", x, operand)


def broadcast_operands(x: Value, y: Value) -> tuple[Value, Value]:
    """Broadcasts `x` and `y` to their common shape, for an op that does not broadcast."""
    if x.partial_shape == y.partial_shape and None not in get_shape(x):
        return x, y
    shape = build_op("broadcast_args", build_op("shape", x), build_op("shape", y))
    return build_op("broadcast_to", x, shape), build_op("broadcast_to", y, shape)


def expand_dims(x: Value, axis: int) -> Value:
    if get_shape(x).count(None) > 1:
        return build_op("expand_dims", x, index(axis))
    return reshape(x, insert_axis(get_extents(x), axis, 1))


def squeeze(x: Value, axis: int) -> Value:
    return build_op("squeeze", x, squeeze_dims=(normalize_axis(get_rank(x), axis),))


def align_to_axis(x: Value, axis: int, rank: int) -> Value:
    """Reshapes the 1-D tensor `x` to broadcast along `axis` of a tensor of rank `rank`."""
    return reshape(x, [get_extent(x, 0), *[1] * (rank - 1 - normalize_axis(rank, axis))])


def transpose(x: Value, permutation: Iterable[int]) -> Value:
    axes = [normalize_axis(get_rank(x), axis) for axis in permutation]
    if axes == list(range(get_rank(x))):
        return x
    require(not get_other_axes(get_rank(x), axes), f"{axes} does not permute {get_rank(x)} axes")
    return build_op("transpose", x, vector(axes)) if x.constant is None else constant(x.constant.transpose(axes))


def move_axis(x: Value, source: int, target: int) -> Value:
    axes = range(get_rank(x))
    return transpose(x, insert_axis(replace_axis(axes, source), target, normalize_axis(len(axes), source)))


def slice_axis(x: Value, axis: int, start: Index, size: Index) -> Value:
    if (start, size) == (0, get_dimension(x, axis)):
        return x
    sizes = [-1 if extent is None else extent for extent in get_shape(x)]
    return build_op(
        "slice", x, vector(replace_axis([0] * get_rank(x), axis, start)), vector(replace_axis(sizes, axis, size))
    )


def pad(x: Value, edges: Iterable[Sequence[Index]], padding_value: Any = 0) -> Value:
    paddings = reshape(vector(edge for pair in edges for edge in pair), [get_rank(x), 2])
    if set(infer_partial_constant(paddings) or ()) <= {0}:
        return x
    return (
        build_op("padv2", x, paddings, constant(padding_value, x.scalar))
        if padding_value
        else build_op("pad", x, paddings)
    )


def pad_axis(x: Value, axis: int, low: Index, high: Index, padding_value: Any = 0) -> Value:
    return pad(x, replace_axis([(0, 0)] * get_rank(x), axis, (low, high)), padding_value)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else build_op("concatenation", *parts, axis=axis)


def pack(parts: Sequence[Value], axis: int) -> Value:
    return build_op("pack", *parts, axis=axis, values_count=len(parts))


def unpack(x: Value, axis: int, count: int) -> Sequence[Value]:
    return build_results("unpack", [x], [x.element] * count, axis=axis, num=count)


def split(x: Value, axis: Index, count: int) -> Sequence[Value]:
    return build_results("split", [index(axis), x], [x.element] * count, num_splits=count)


def take(x: Value, indices: Any, axis: int, batch_axes: int = 0) -> Value:
    positions = indices if isinstance(indices, Value) else constant(indices, I32)
    return build_op("gather", x, positions, axis=normalize_axis(get_rank(x), axis), batch_dims=batch_axes)


def matmul(x: Value, y: Value, transpose_x: bool = False, transpose_y: bool = False) -> Value:
    """NumPy's `matmul`. With constant weights it builds a `fully_connected`, which can be quantized."""
    is_weights = (y.constant is not None or y.get_defining_op("tfl.fake_quant")) and y.rank == 2 and y.scalar.is_float
    if not is_weights:
        return build_op("batch_matmul", x, y, adj_x=bool(transpose_x), adj_y=bool(transpose_y))
    rows, weights = move_axis(x, -1, -2) if transpose_x else x, y if transpose_y else transpose(y, (1, 0))
    return build_op("fully_connected", rows, weights, tfl.no_value(), keep_num_dims=get_rank(x) != 2)


def counted_loop(count: Index, carried: Sequence[Value], step: Callable[..., Sequence[Value]]) -> Sequence[Value]:
    """`step` receives an i32 induction variable and the carried values, and returns the next carried values."""

    def build_condition(counter: Value, *_: Value) -> Value:
        return less(counter, index(count))

    def build_iteration(counter: Value, *values: Value) -> list[Value]:
        return [add(counter, 1), *step(counter, *values)]

    operands = [index(0), *carried]
    types = [value.type for value in operands]
    regions = [build_region(types, body, "tfl.yield") for body in (build_condition, build_iteration)]
    return create_op("tfl.while", operands, types, None, regions).results[1:]

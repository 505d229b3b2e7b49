"""Constants, checks, shape arithmetic and simple data movement."""

import functools
import itertools
import math

import numpy as np

from tensorkiln.dialects import tfl
from tensorkiln.dialects.stablehlo.hlo import normalize_axis
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.dimensions import (
    broadcast_partial_shapes,
    get_constant_int,
    get_constant_ints,
    get_shape,
    require_static,
    unify_extents,
)
from tensorkiln.dialects.tfl.lite import (
    Index,
    add,
    build_op,
    div,
    equal,
    less,
    less_equal,
    logical_and,
    maximum,
    mul,
    select,
    sub,
)
from tensorkiln.ir import Operation, Value, create_op
from tensorkiln.ir.types import BOOL, I64, Scalar
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()


@RULES.on("tf.Const")
def _lower_constant(op: Operation) -> Results:
    return lite.constant(op["value"]) if isinstance(op.result.element, Scalar) else None


def build_check(condition: Value, message: str) -> None:
    create_op("tk.check", [condition], attributes={"message": message})


def check_range(x: Value, limit: Index, message: str) -> None:
    """Checks that `0 <= x < limit`."""
    build_check(logical_and(less_equal(0, x), less(x, lite.cast(lite.index(limit), x.element))), message)


@RULES.on("tf.Assert")
def _lower_assert(op: Operation) -> Results:
    texts = [x.constant for x in op.operands[1:] if x.constant is not None and x.element == tfl.STRING]
    words = [word.decode(errors="replace") for text in texts for word in text.flat]
    build_check(op.operands[0], " ".join([f"the assertion at {op.location} failed", *words]))
    return ()


@RULES.op("CheckNumerics CheckNumericsV2")
def _lower_check_numerics(op: Operation, x: Value) -> Results:
    build_check(
        less(build_op("abs", x), math.inf), f"{op['message']}: the tensor at {op.location} has NaN or infinite values"
    )
    return x


@RULES.op("EnsureShape")
def _lower_ensure_shape(op: Operation, x: Value) -> Results:
    shape = get_shape(x) if op["shape"] is None else op["shape"]
    require(len(shape) == x.rank, f"expected the shape {shape}, got {x.type}")
    for axis, (actual, expected) in enumerate(zip(get_shape(x), shape, strict=True)):
        if unify_extents(actual, expected) != actual:
            build_check(
                equal(lite.get_extent(x, axis), expected), f"the tensor at {op.location} must have the shape {shape}"
            )
    return x


@RULES.op("Equal NotEqual")
def _lower_equality(op: Operation, x: Value, y: Value) -> Results:
    """If `incompatible_shape_error` is false, tensors that do not broadcast compare unequal."""
    if op["incompatible_shape_error"]:
        return None
    pairs = zip(reversed(get_shape(x)), reversed(get_shape(y)), strict=False)
    if all(1 in pair or len(set(require_static(pair))) == 1 for pair in pairs):
        return build_op(op.name, x, y)
    return lite.constant(op.name == "tf.NotEqual")


@RULES.op("ToBool")
def _lower_to_bool(op: Operation, x: Value) -> Results:
    return less(0, lite.index(lite.multiply_indices(lite.get_extents(x)))) if x.rank else lite.cast(x, BOOL)


@RULES.on("tf.AddN")
def _lower_add_n(op: Operation) -> Results:
    """Chains additions, because LiteRT's ADD_N supports only two types and its delegate does not run it."""
    is_numeric = isinstance(op.result.element, Scalar)
    return functools.reduce(functools.partial(build_op, "tf.AddV2"), op.operands) if is_numeric else None


@RULES.on("tf.ShapeN")
def _lower_shape_n(op: Operation) -> Results:
    if not all(isinstance(x.element, Scalar) for x in op.operands):
        return None
    return [build_op("shape", x, element=result.element) for x, result in zip(op.operands, op.results, strict=True)]


@RULES.op("Size")
def _lower_size(op: Operation, x: Value) -> Results:
    size = lite.multiply_indices(lite.get_extents(x))
    return lite.cast(size, op.result.element) if isinstance(size, Value) else lite.constant(size, op.result.scalar)


@RULES.op("ConcatOffset")
def _lower_concat_offset(op: Operation, axis: Value, *shapes: Value) -> Results:
    require(shapes, "expected at least 1 shape, got 0")
    (rank,) = require_static(get_shape(shapes[0]))
    on_axis = np.arange(rank) == normalize_axis(rank, get_constant_int(axis))
    start = lite.constant(np.zeros(rank), shapes[0].scalar)
    return list(itertools.accumulate((mul(shape, on_axis) for shape in shapes[:-1]), add, initial=start))


@RULES.op("BroadcastGradientArgs")
def _lower_broadcast_gradient_args(op: Operation, *shapes: Value) -> Results:
    """Returns, for each of the two `shapes`, the axes along which it is broadcast."""
    first, second = map(get_constant_ints, shapes)
    rank = len(broadcast_partial_shapes(first, second))
    padded = [np.array((1,) * (rank - len(shape)) + shape) for shape in (first, second)]
    return [lite.constant(np.flatnonzero((shape == 1) & (first != second)), shapes[0].scalar) for shape in padded]


@RULES.op("InvertPermutation")
def _lower_invert_permutation(op: Operation, x: Value) -> Results:
    count, indices = lite.get_extent(x, 0), lite.narrow_indices(x)
    inverse = build_op("scatter_nd", lite.expand_dims(indices, 1), lite.iota(count), lite.vector([count]))
    build_check(
        equal(lite.take(inverse, indices, 0), lite.iota(count)), f"the permutation at {op.location} has duplicates"
    )
    return lite.cast(inverse, x.element)


def _get_formats(op: Operation) -> tuple[str, str]:
    source, target = op["src_format"], op["dst_format"]
    require(sorted(source) == sorted(target), f"dst_format {target!r:.20} must permute src_format {source!r:.20}")
    return source, target


@RULES.op("DataFormatDimMap")
def _lower_dim_map(op: Operation, x: Value) -> Results:
    source, target = _get_formats(op)
    table = lite.constant([target.index(axis) for axis in source], x.scalar)
    return lite.take(table, build_op("floor_mod", x, table.size), 0)


@RULES.op("DataFormatVecPermute")
def _lower_vec_permute(op: Operation, x: Value) -> Results:
    source, target = _get_formats(op)
    if require_static(get_shape(x))[:1] == (len(source) - 2,):
        source, target = (layout.replace("N", "").replace("C", "") for layout in (source, target))
    return lite.take(x, [source.index(axis) for axis in target], 0)


@RULES.op("LinSpace")
def _lower_linspace(op: Operation, start: Value, stop: Value, count: Value) -> Results:
    last = lite.cast(maximum(sub(count, 1), 1), start.element)
    steps = lite.cast(lite.iota(count), start.element)
    return select(equal(steps, last), stop, add(mul(steps, div(sub(stop, start), last)), start))


@RULES.op("OneHot")
def _lower_one_hot(op: Operation, indices: Value, depth: Value, on: Value, off: Value) -> Results:
    return build_op(
        "one_hot", indices if indices.element is I64 else lite.index(indices), depth, on, off, axis=op["axis"]
    )


@RULES.op("Concat ConcatV2")
def _lower_concat(op: Operation, *operands: Value) -> Results:
    axis, parts = (operands[0], operands[1:]) if op.name == "tf.Concat" else (operands[-1], operands[:-1])
    return lite.concatenate(parts, normalize_axis(parts[0].rank, get_constant_int(axis)))


@RULES.op("Reverse ReverseV2")
def _lower_reverse(op: Operation, x: Value, axes: Value) -> Results:
    """Reverses one axis at a time, because LiteRT can reverse only adjacent axes together."""
    reversed_axes = (
        [axis for axis, flag in enumerate(get_constant_ints(axes)) if flag]
        if op.name == "tf.Reverse"
        else get_constant_ints(axes)
    )
    for axis in reversed_axes:
        x = build_op("reverse_v2", x, lite.vector([normalize_axis(x.rank, axis)]))
    return x


@RULES.op("ReverseSequence")
def _lower_reverse_sequence(op: Operation, x: Value, lengths: Value) -> Results:
    sequence_axis, batch = normalize_axis(x.rank, op["seq_dim"]), normalize_axis(x.rank, op["batch_dim"])
    return build_op("reverse_sequence", x, lengths, seq_dim=sequence_axis, batch_dim=batch)


@RULES.op("Roll")
def _lower_roll(op: Operation, x: Value, shifts: Value, axes: Value) -> Results:
    for index, axis in enumerate(get_constant_ints(axes)):
        count = lite.index(lite.get_extent(x, axis))
        period, shift = maximum(count, 1), lite.extract_element(shifts, index) if shifts.rank else shifts
        shift = lite.index(build_op("floor_mod", shift, lite.cast(period, shift.element)))
        x = lite.take(x, build_op("floor_mod", sub(lite.iota(count), shift), period), axis)
    return x

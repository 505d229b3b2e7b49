"""Ops on bounded tensors. Each runs on the whole tensor, and its results are bounded in turn."""

import functools
import math
from collections.abc import Callable, Sequence

from tensorkiln.analysis.stablehlo import analyze_scalar
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Operation, Trait, Value, build_value
from tensorkiln.ir.types import I32, Tensor
from tensorkiln.lowering.tfl_to_stablehlo import movement, slicing
from tensorkiln.lowering.tfl_to_stablehlo.bounded import moves, windows
from tensorkiln.lowering.tfl_to_stablehlo.bounded.values import (
    Bound,
    Bounds,
    alone,
    bound_of,
    bounded,
    common_use,
    get_padded_value,
    twin,
)
from tensorkiln.lowering.tfl_to_stablehlo.common import (
    REDUCTION_COMBINERS,
    cast_from_storage,
    get_storage,
    is_quantized,
    require_constant_int,
    require_constant_ints,
)
from tensorkiln.lowering.tfl_to_stablehlo.indexing import SEGMENT_COMBINERS, build_sparse_to_dense
from tensorkiln.lowering.tfl_to_stablehlo.reductions import get_reduced_axes
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()
CHECKED = ("tfl.div", "tfl.floor_div", "tfl.floor_mod", "tfl.pow", "tfl.rsqrt")  # in their last operand, if integer
WINDOWS = ("tfl.conv_2d", "tfl.depthwise_conv_2d", "tfl.max_pool_2d", "tfl.average_pool_2d")
BY_IMAGES = (*WINDOWS, "tfl.resize_bilinear", "tfl.resize_nearest_neighbor")
SEQUENCES = tuple(f"tfl.{ways}directional_sequence_{cell}" for ways in ("uni", "bi") for cell in ("rnn", "lstm"))
AWARE = ("tfl.bounded", "tfl.yield", "tfl.while", *SEQUENCES)  # their own rules see to bounded values
NEUTRAL_ROWS: dict[str, tuple[float, ...]] = {
    "tfl.scatter_nd": (0, 0),
    "tfl.where": (0,),
    **{f"tfl.unsorted_segment_{name}": (0, -1) for name in SEGMENT_COMBINERS},
    "tfl.non_max_suppression_v4": (0, -math.inf),
    "tfl.non_max_suppression_v5": (0, -math.inf),
}


@RULES.on("*")
def _propagate(op: Operation) -> Sequence[Value] | None:
    is_elementwise = Trait.ELEMENTWISE in op.definition.traits
    if not (op.dialect == "tfl" or (op.dialect == "tf" and is_elementwise)) or op.name in AWARE:
        return None
    if not any(bounds := list(map(bound_of, op.operands))) or slicing.is_part_of_update(op) or _counts_rows(op, bounds):
        return None
    rule = _elementwise if is_elementwise else _RULES.get(op.name)
    if (results := (rule and rule(op, bounds)) or _along_other_axes(op, bounds)) is None:
        raise op.make_unsupported_error("an operand whose extent depends on the data")
    return results


@RULES.on("tk.check")
def _check_used_rows(op: Operation) -> Sequence[Value] | None:
    if (bound := bound_of(op.operands[0])) is None:
        return None
    hlo.check(bound.filled(True), op["message"])
    return ()


def _counts_rows(op: Operation, bounds: Bounds) -> bool:
    """No filler is neutral to a mean or a quantized softmax along the bounded axis, so their own rules see to it."""
    if (bound := alone(bounds)) and op.name == "tfl.mean":
        return bound.axis in get_reduced_axes(op)
    return bool(
        bound
        and op.name == "tfl.softmax"
        and is_quantized(bound.padded_value)
        and bound.axis == bound.padded_value.rank - 1
    )


def _matched(op: Operation, bounds: Bounds) -> tuple[list[Value], Value]:
    """The whole operands with one capacity, and the extent that they all must have."""
    min_size = min(bound.capacity for bound in bounds if bound)

    def cut(padded_value: Value, axis: int, _: Value) -> Value:
        is_longer = padded_value.shape[axis] > min_size
        return (
            cast_from_storage(hlo.slice_axis(get_storage(padded_value), axis, 0, min_size), padded_value.element)
            if is_longer
            else padded_value
        )

    return [cut(*bound) if bound else x for x, bound in zip(op.operands, bounds, strict=True)], common_use(op, bounds)


def _broadcast(op: Operation, bounds: Bounds) -> tuple[list[Value], Value]:
    """Like `_matched`, where an extent may also turn out to be 1, and then repeats."""
    single = {bound.used for bound in bounds if bound and analyze_scalar(bound.used).low <= 1}
    if not single or len(extents := dict.fromkeys(bound.used for bound in bounds if bound)) == 1:
        return _matched(op, bounds)
    used = functools.reduce(lambda first, second: hlo.select(first.equals(1), second, first), extents)
    for each in extents:
        hlo.check(each.equals(used) | each.equals(1), f"{op.location}: the extents of the operands differ")
    rows = hlo.iota([max(bound.capacity for bound in bounds if bound)], 0)

    def repeated(bound: Bound) -> Bound:
        padded_value = (
            bound.picked(hlo.select(bound.used.equals(1), 0, rows)) if bound.used in single else bound.padded_value
        )
        return Bound(padded_value, bound.axis, used)

    return _matched(op, [bound and repeated(bound) for bound in bounds])


def _harmless(x: Value) -> int:
    """A stored number that no op refuses as a divisor, an exponent or a root's argument."""
    if not is_quantized(x):
        return 1
    low, high = map(int, x.scalar.limits)
    return high if high != movement.get_zero_point(x) else low


def _elementwise(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    from_end, *others = {bound.axis - bound.padded_value.rank for bound in bounds if bound}
    fixed = [x for x, bound in zip(op.operands, bounds, strict=True) if not bound and x.rank >= -from_end]
    if others or any(x.shape[from_end] != 1 for x in fixed):
        return None
    operands, used = _broadcast(op, bounds)
    last = operands[-1]
    is_checked = op.name == "tfl.floor_div" or ((op.name in CHECKED or op.dialect == "tf") and last.scalar.is_integer)
    if is_checked and bounds[-1]:
        operands[-1] = Bound(last, last.rank + from_end, used).filled(_harmless(last))
    return [bounded(twin(op, operands)[0], max(x.rank for x in operands) + from_end, used)]


def _select(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    return _elementwise(op, bounds) if len({x.rank for x in op.operands}) == 1 else None


def _shape(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    assert bounds[0]
    padded_value, axis, used = bounds[0]
    if op.name == "tfl.rank":
        return twin(op, [padded_value])
    if (interval := analyze_scalar(used)).low < 0 or interval.high != padded_value.shape[axis]:
        used = hlo.clamp(used, 0, padded_value.shape[axis])  # so that counts made from it have limits
    extents = [used if index == axis else hlo.constant(n, I32) for index, n in enumerate(padded_value.shape)]
    return [hlo.concatenate([hlo.reshape(hlo.convert(n, op.result.scalar), [1]) for n in extents], 0)]


def _look_up(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    if (picks := alone(bounds)) is None:
        return None
    return [bounded(twin(op, [picks.filled(0), op.operands[1]])[0], picks.axis, picks.used)]


def _gather(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    source, picks = bounds
    x, indices = map(get_padded_value, op.operands)
    axis, batch_axes = hlo.normalize_axis(x.rank, op["axis"]), op["batch_dims"] + indices.rank * (op["batch_dims"] < 0)
    indices = picks.filled(0) if picks else indices
    if any(bound and bound.axis < batch_axes for bound in bounds):
        is_paired = source and picks and source.axis == picks.axis
        return (
            [bounded(twin(op, [x, indices])[0], source.axis, common_use(op, bounds))] if source and is_paired else None
        )
    if source and source.axis != axis:
        moved = source.axis + (indices.rank - batch_axes - 1) * (source.axis > axis)
        return None if picks else [bounded(twin(op, [x, indices])[0], moved, source.used)]
    if source:
        _check_rows(op, picks.filled(-1) if picks else indices, source)
    (result,) = twin(op, [x, indices])
    return [bounded(result, axis + picks.axis - batch_axes, picks.used) if picks else result]


def _gather_nd(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    source, picks = bounds
    x, indices = map(get_padded_value, op.operands)
    if (source and source.axis >= indices.shape[-1]) or (picks and picks.axis == indices.rank - 1):
        return None
    if source:
        _check_rows(
            op, hlo.slice_axis(picks.filled(-1) if picks else indices, -1, source.axis, source.axis + 1), source
        )
    (result,) = twin(op, [x, picks.filled(0) if picks else indices])
    return [bounded(result, picks.axis, picks.used) if picks else result]


def _check_rows(op: Operation, rows: Value, source: Bound) -> None:
    hlo.check(hlo.convert(rows, I32) < source.used, f"{op.location}: bad index")


def _reduce(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    if (bound := bounds[0]) is None:
        return None
    (padded_value, axis, used), listed = bound, op.operands[1]
    if axis not in (reduced := get_reduced_axes(op)):
        dropped = 0 if op.attributes.get("keep_dims") else sum(each < axis for each in reduced)
        return [bounded(twin(op, [padded_value, listed])[0], axis - dropped, used)]
    if op.name == "tfl.reduce_prod" and is_quantized(padded_value):
        return None
    if op.name in ("tfl.arg_max", "tfl.arg_min"):
        hlo.check(used > 0, f"{op.location}: axis {axis} is empty")
    identity = hlo.get_identity(REDUCTION_COMBINERS[op.name], padded_value.scalar)
    return twin(op, [bound.filled(movement.get_zero_point(padded_value) if op.name == "tfl.sum" else identity), listed])


def _matrix_product(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    rank = max(x.rank for x in op.operands)
    lasts = (rank - 2, "depth")[:: -1 if op["adj_x"] else 1], ("depth", rank - 1)[:: -1 if op["adj_y"] else 1]
    # For each axis of each operand, the result's axis that it becomes.
    roles = [(*range(rank - x.rank, rank - 2), *last) for x, last in zip(op.operands, lasts, strict=True)]
    role, *others = {own[bound.axis] for own, bound in zip(roles, bounds, strict=True) if bound}
    fixed = [(x, own) for x, own, bound in zip(op.operands, roles, bounds, strict=True) if not bound and role in own]
    if others or any(role == "depth" or x.shape[own.index(role)] != 1 for x, own in fixed):
        return None
    if isinstance(role, int):
        operands, used = _broadcast(op, bounds)
        return [bounded(twin(op, operands)[0], role, used)]
    operands, used = _matched(op, bounds)
    pairs = zip(operands, roles, strict=True)
    return twin(op, [Bound(x, own.index(role), used).filled(movement.get_zero_point(x)) for x, own in pairs])


def _fully_connected(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    """Its input stands for a matrix, unless it keeps its axes."""
    (x, weights, *rest), bound = op.operands, alone(bounds)
    if bound is None or op["keep_num_dims"]:
        return None

    def as_matrix(value: Value, width: int) -> Value:
        return build_value("tfl.reshape", value, hlo.constant([-1, width], I32), type=Tensor(None, value.element))

    units, depth = weights.shape
    if bound.axis == x.rank - 1 or bound.padded_value.shape[-1] != depth:
        return twin(op, [as_matrix(x, depth), weights, *rest])
    (result,) = twin(op, op.operands, keep_num_dims=True)
    return [result if x.rank == 2 else as_matrix(result, units)]


def _scan(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    """Cumulative sums and softmax, along any axis. What is not in use adds nothing to their sums."""
    if (bound := alone(bounds)) is None or is_quantized(bound.padded_value):
        return None
    if op.name != "tfl.cumsum" and not (op.attributes.get("beta", 1) > 0 and bound.axis == bound.padded_value.rank - 1):
        return None
    padded_value = bound.filled(
        0 if op.name == "tfl.cumsum" else hlo.get_identity("maximum", bound.padded_value.scalar)
    )
    return [bounded(twin(op, [padded_value, *op.operands[1:]])[0], bound.axis, bound.used)]


def _with_neutral_rows(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    """Ops that pass over rows that hold certain values."""
    fillers = NEUTRAL_ROWS[op.name]
    paired = [bound for bound in bounds[: len(fillers)] if bound and bound.axis == 0]
    if len(paired) != len(fillers) or any(bounds[len(fillers) :]) or any(map(is_quantized, op.operands)):
        return None
    common_use(op, bounds)
    return twin(op, [*map(Bound.filled, paired, fillers), *op.operands[len(fillers) :]])


def _sparse_to_dense(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    indices, _, values, _ = map(get_padded_value, op.operands)
    if not bounds[0] or bounds[1] or bounds[3] or any(bound and bound.axis for bound in bounds) or is_quantized(values):
        return None
    return (
        [build_sparse_to_dense(op, indices, values, common_use(op, bounds))] if bounds[2] or values.size == 1 else None
    )


def _along_other_axes(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    """Ops that treat every position on the bounded axis alike, and apart from the others."""
    is_join = op.name in ("tfl.concatenation", "tfl.pack")
    data = bounds if is_join else [bounds[op.name == "tfl.split"]]
    axes = {bound and bound.axis for bound in data}
    if (bound := data[0]) is None or len(axes) > 1 or sum(map(bool, bounds)) > len(data):
        return None
    if (axis := _result_axis(op, bound)) is None:
        return None
    operands, used = _matched(op, bounds)
    return [bounded(result, axis, used) for result in twin(op, operands)]


def _result_axis(op: Operation, bound: Bound) -> int | None:
    name, axis, rank = op.name.removeprefix("tfl."), bound.axis, bound.padded_value.rank
    if name == "transpose":
        return [hlo.normalize_axis(rank, each) for each in require_constant_ints(op, op.operands[1])].index(axis)
    if name == "squeeze" and op["squeeze_dims"]:
        return movement.get_unsqueezed_axes(op.operands[0].partial_shape or (), op["squeeze_dims"]).index(axis)
    if name in ("pack", "one_hot", "expand_dims"):
        new = require_constant_int(op, op.operands[1]) if name == "expand_dims" else op["axis"]
        return axis + (hlo.normalize_axis(rank + 1, new) <= axis)
    if name in ("concatenation", "unpack", "split", "split_v"):
        listed = op.operands[0 if name == "split" else -1]
        along = hlo.normalize_axis(rank, require_constant_int(op, listed) if name.startswith("split") else op["axis"])
        return None if along == axis else axis - (name == "unpack" and along < axis)
    if op.name in BY_IMAGES:
        return None if axis else 0
    if name == "tile":
        return axis if require_constant_ints(op, op.operands[1])[axis] == 1 else None
    by_rows = name in ("softmax", "log_softmax", "l2_normalization", "topk_v2", "fully_connected")
    return axis if name == "zeros_like" or (by_rows and axis < rank - 1) else None


_RULES: dict[str, Callable[[Operation, Bounds], Sequence[Value] | None]] = {
    **dict.fromkeys(("tfl.shape", "tfl.rank"), _shape),
    **dict.fromkeys(REDUCTION_COMBINERS, _reduce),
    **dict.fromkeys(NEUTRAL_ROWS, _with_neutral_rows),
    **dict.fromkeys(("tfl.cumsum", "tfl.softmax", "tfl.log_softmax"), _scan),
    "tfl.sparse_to_dense": _sparse_to_dense,
    **dict.fromkeys(WINDOWS, windows.slide),
    "tfl.space_to_batch_nd": windows.space_to_batch,
    "tfl.batch_to_space_nd": windows.batch_to_space,
    "tfl.gather": _gather,
    "tfl.gather_nd": _gather_nd,
    "tfl.select": _select,
    "tfl.embedding_lookup": _look_up,
    "tfl.batch_matmul": _matrix_product,
    "tfl.fully_connected": _fully_connected,
    "tfl.reshape": moves.reshape,
    "tfl.reverse_v2": moves.reverse,
    "tfl.reverse_sequence": moves.reverse_sequence,
    "tfl.concatenation": moves.concatenate,
    "tfl.dynamic_update_slice": moves.update_slice,
    "tfl.slice": moves.slice,
    "tfl.strided_slice": moves.strided_slice,
}

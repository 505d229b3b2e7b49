"""Ops that an operand tells how much to make. Where that count is computed but has a limit, the result is bounded."""

from collections.abc import Sequence

from tensorkiln.analysis.domain import AbstractInteger, make_constant
from tensorkiln.analysis.stablehlo import analyze_elements
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I32
from tensorkiln.lowering.tfl_to_stablehlo.bounded.values import MAX_COUNT, bound_of, bounded, twin
from tensorkiln.lowering.tfl_to_stablehlo.common import (
    get_optional_operand,
    is_quantized,
    materialize_integer,
    materialize_vector,
)
from tensorkiln.lowering.tfl_to_stablehlo.movement import get_zero_point
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()


def _lists(operand: Value) -> list[AbstractInteger]:
    """Anything but plain integers is left to the op's usual rule."""
    return (
        analyze_elements(operand)
        if operand.scalar.is_integer and not is_quantized(operand) and not bound_of(operand)
        else []
    )


def _count(op: Operation, entry: AbstractInteger) -> tuple[int, Value] | None:
    """The most that a count can be, and what it is."""
    if (max_size := entry.high) > MAX_COUNT:
        return None
    hlo.check((count := materialize_integer(entry)) >= 0, f"{op.location}: a count is negative")
    return max(max_size, 0), hlo.convert(count, I32)


def _only_computed(listed: Sequence[AbstractInteger]) -> int | None:
    positions = [position for position, entry in enumerate(listed) if entry.source]
    return positions[0] if len(positions) == 1 else None


def _at_most(op: Operation, operand: Value, axis: int, unit: int = 1) -> Value | None:
    """The op with the most that the operand's entry for this axis can be. It counts so many rows at a time."""
    listed = analyze_elements(operand)
    if (count := _count(op, listed[axis])) is None:
        return None
    largest = hlo.constant([count[0] if entry.source else entry.offset for entry in listed], I32)
    (padded_value,) = twin(op, [largest if each is operand else each for each in op.operands])
    return bounded(padded_value, axis, count[1] * unit if unit != 1 else count[1])


@RULES.on("tfl.fill", "tfl.broadcast_to")
def _spread(op: Operation) -> Value | None:
    shape, x = op.operands if op.name == "tfl.fill" else reversed(op.operands)
    if (axis := _only_computed(_lists(shape))) is None or bound_of(x):
        return None
    is_repeated = (from_end := shape.size - axis) > x.rank or x.shape[-from_end] == 1
    return _at_most(op, shape, axis) if is_repeated else None


@RULES.on("tfl.tile")
def _repeat(op: Operation) -> Value | None:
    x, multiples = op.operands
    if (axis := _only_computed(_lists(multiples))) is None or bound_of(x):
        return None
    return _at_most(op, multiples, axis, x.shape[axis])


@RULES.on("tfl.range")
def _range(op: Operation) -> Value | None:
    lists = [_lists(operand) for operand in op.operands]
    if any(len(each) != 1 for each in lists):
        return None
    (start,), (limit,), (delta,) = lists
    if start.source or not limit.source or delta.constant != 1:
        return None
    count = _count(op, limit - start)
    return count and bounded(hlo.iota([count[0]], 0, op.result.scalar) + start.offset, 0, count[1])


@RULES.on("tfl.topk_v2")
def _top_k(op: Operation) -> Sequence[Value] | None:
    """Equal values keep their order, so the ones that are not in use come last."""
    (x, k), bound = op.operands, bound_of(op.operands[0])
    if len(ks := _lists(k)) != 1 or (bound.axis != bound.padded_value.rank - 1 if bound else not ks[0].source):
        return None
    x = bound.filled(hlo.get_identity("maximum", x.scalar)) if bound else x
    count, max_size = materialize_integer(ks[0]), min(max(ks[0].high, 0), x.shape[-1])
    available = hlo.convert(bound.used, count.scalar) if bound else x.shape[-1]
    hlo.check((count >= 0) & (count <= available), f"{op.location}: k is out of range")
    return [bounded(result, x.rank - 1, count) for result in twin(op, [x, hlo.constant(max_size, I32)])]


@RULES.on("tfl.pad", "tfl.padv2")
def _pad(op: Operation) -> Value | None:
    """The bounded axis's amounts may be computed, as where detections are padded to a fixed number."""
    (_, paddings, *rest), bound = op.operands, bound_of(op.operands[0])
    amounts, filler = _lists(paddings), rest and get_optional_operand(rest[0])
    if bound is None or len(amounts) != 2 * bound.padded_value.rank or (filler and is_quantized(filler)):
        return None
    (padded_value, axis, used), own = bound, slice(2 * bound.axis, 2 * bound.axis + 2)
    ends, amounts[own] = amounts[own], [make_constant(0)] * 2
    before, after = (_count(op, end) for end in ends)
    if not (before and after) or any(amount.source for amount in amounts):
        return None
    if room := before[0] + after[0]:
        filling = hlo.reshape(filler, ()) if filler else get_zero_point(op.result)
        padded_value, used = bound.padded(before[1], bound.capacity + room, filling), before[1] + used + after[1]
    return bounded(
        twin(op, [padded_value, hlo.reshape(materialize_vector(amounts), paddings.shape), *rest])[0], axis, used
    )

"""Reading the integers and parameters of quantized values, and building quantized results."""

from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.errors import RequirementError
from tensorkiln.ir import Operation, Value, get_splat_value
from tensorkiln.ir.arrays import broadcast_shapes
from tensorkiln.ir.types import BOOL, I8, I16, I32, U8, Array, Quantized, Tensor, Type
from tensorkiln.lowering.tfl_to_stablehlo.common import ACTIVATION_BOUNDS, cast_from_storage, get_storage
from tensorkiln.lowering.tfl_to_stablehlo.quantized.fixed import Integers, cast, clamp, round_away
from tensorkiln.lowering.tfl_to_stablehlo.quantized.tables import enumerate_values
from tensorkiln.rewrite import Rule, RuleSet

Bounds = tuple[int, int]
Formula = Callable[..., Integers]  # maps operands to the result, all with their zero points subtracted


def integer_rule(rules: RuleSet, *names: str, operands: int = 1) -> Callable[[Rule], Rule]:
    """Registers a rule for ops whose first `operands` operands are per-tensor quantized, all as i8, ui8 or i16."""

    def register_rule(rule: Rule) -> Rule:
        def apply_if_supported(op: Operation) -> Value | Sequence[Value] | None:
            types = [operand.element for operand in op.operands[:operands]]
            storages = {
                type.storage if isinstance(type, Quantized) and type.scales.size == 1 else None for type in types
            }
            return rule(op) if storages in ({I8}, {U8}, {I16}) else None

        rules.on(*(f"tfl.{name}" for name in names))(apply_if_supported)
        return rule

    return register_rule


def get_quantized_type(source: Value | Type | None) -> Quantized:
    """Returns the quantized type of `source`, which must be quantized per tensor."""
    type = source.element if isinstance(source, Value | Tensor) else source
    if not isinstance(type, Quantized) or type.scales.size != 1 or type.storage.bits > 32:
        raise RequirementError(f"expected a tensor that is quantized with one scale, got {source!s:.200}")
    low, high = type.storage.limits
    require(type.scale >= 0, f"the scale {type.scale:g} is out of range")
    require(low <= type.zero_point <= high, f"the zero point {type.zero_point} is out of range")
    return type


def get_scale(source: Value | Type | None) -> np.float64:
    """A NumPy scalar, so that dividing by a scale of 0 follows IEEE 754."""
    return np.float64(get_quantized_type(source).scale)


def get_scale_32(source: Value | Type | None) -> np.float32:
    """Returns the scale as float32, for the kernels in which LiteRT combines scales in float."""
    return np.float32(get_quantized_type(source).scale)


def get_channel_scales(weights: Value, axis: int) -> Array:
    """Returns the per-tensor scale of `weights`, or one scale per index of `axis`."""
    type = weights.element
    if not isinstance(type, Quantized) or type.blocks or (type.scales.size > 1 and type.axis != axis % weights.rank):
        raise RequirementError(f"weights need one scale, or one per output channel, got {weights.type!s:.200}")
    require(type.scales.size in (1, weights.shape[axis]), f"{type.scales.size} scales for weights of {weights.shape}")
    return type.scales.reshape(-1 if type.scales.size > 1 else ())


def subtract_zero_point(x: Value) -> Value:
    wide, zero_point = hlo.convert(get_storage(x), I32), get_quantized_type(x).zero_point
    return wide - zero_point if zero_point else wide


def get_activation_bounds(op: Operation) -> Bounds:
    """Returns the stored range of the fused activation. LiteRT ignores activations that are not clamps."""
    function = op.attributes.get("fused_activation_function", "NONE")
    type, real_bounds = (
        get_quantized_type(op.result),
        np.array(ACTIVATION_BOUNDS.get(function, ACTIVATION_BOUNDS["NONE"]), "f"),
    )
    quantized = np.where(
        np.isinf(real_bounds) | (real_bounds == 0), real_bounds, round_away(real_bounds / get_scale_32(type))
    )
    low, high = np.clip(quantized + type.zero_point, *type.storage.limits)
    return int(low), int(high)


def narrow_to_storage(x: Integers, type: Quantized, bounds: Bounds | None = None) -> Integers:
    """Adds the zero point of `type` to `x`, clamps it to `bounds` and casts it to the storage type."""
    quantized = cast(x + type.zero_point, I32) if type.zero_point else x
    return cast(clamp(quantized, *(bounds or type.storage.limits)), type.storage)


def build_quantized_result(op: Operation, x: Value) -> Value:
    type = get_quantized_type(op.result)
    return cast_from_storage(narrow_to_storage(x, type, get_activation_bounds(op)), type)


def apply_formula(formula: Formula, operands: Sequence[Value], type: Quantized, bounds: Bounds | None = None) -> Value:
    """Builds `formula` as one table lookup if it depends on a single 8-bit value, and as arithmetic otherwise."""
    if (match := match_single_byte_source(operands)) is None:
        return cast_from_storage(narrow_to_storage(formula(*map(subtract_zero_point, operands)), type, bounds), type)
    byte, arguments = match
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    return cast_from_storage(
        hlo.broadcast_to(_build_lookup(byte, narrow_to_storage(formula(*arguments), type, bounds), type), shape), type
    )


def merge_loop_tail(compute: Callable[[bool], Value], trip_count: int, lane_count: int) -> Value:
    """`compute(is_vectorized)` as in LiteRT's vector loop, and at the end of every `trip_count` as in its scalar tail.

    The two differ only in shifts by more than 31 bits.
    """
    body, tail = compute(True), compute(False)
    in_body = np.arange(trip_count) < trip_count - trip_count % lane_count
    mask = hlo.reshape(hlo.constant(in_body, BOOL, (body.size // max(trip_count, 1), trip_count)), body.shape)
    return cast_from_storage(hlo.select(mask, get_storage(body), get_storage(tail)), body.element)


def apply_table(x: Value, table: Array, type: Quantized) -> Value:
    """Looks up `x` in `table`, which has the stored result for each storage value of `x`, in ascending order."""
    source, values = _get_lookup_source(get_storage(x))
    return cast_from_storage(_build_lookup(source, table[values - x.scalar.limits[0]], type), type)


def match_single_byte_source(operands: Sequence[Value]) -> tuple[Value, list[Array]] | None:
    """Returns an 8-bit value that determines all `operands`, as in `x * logistic(x)`, and each operand's table."""
    sources, arguments = set(), []
    for operand in operands:
        if (values := get_splat_value(get_storage(operand).constant)) is None:
            source, values = _get_lookup_source(get_storage(operand))
            sources.add(source)
        arguments.append(np.asarray(values, np.int64) - get_quantized_type(operand).zero_point)
    return (source, arguments) if len(sources) == 1 and source.scalar.bits == 8 else None


def _get_lookup_source(x: Value) -> tuple[Value, Array]:
    """Returns the index and table of the lookup that defines `x`, or else `x` and the identity table."""
    if lookup := x.get_defining_op("tk.lookup"):
        return lookup.operands[0], lookup["table"].astype(np.int64)
    return x, enumerate_values(x.scalar) if x.scalar.bits <= 16 else np.zeros(0, np.int64)


def _build_lookup(x: Value, table: Array, type: Quantized) -> Value:
    """Tables that only add a constant or clamp need no lookup."""
    table, inputs = table.astype(type.storage.dtype), enumerate_values(x.scalar)
    if (
        type.storage.bits == x.scalar.bits
        and (offset := get_splat_value(table - inputs.astype(table.dtype))) is not None
    ):
        same_bits = hlo.convert(x, type.storage)
        return same_bits + offset if offset else same_bits
    if type.storage is x.scalar and np.array_equal(table, np.clip(inputs, table[0], table[-1])):
        return hlo.clamp(x, table[0], table[-1])
    return hlo.lookup(x, table)

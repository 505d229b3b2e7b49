"""Fake quantization: ops that round floats as quantization would."""

from tensorkiln.dialects.stablehlo.shapes import get_other_axes, require
from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.dimensions import get_constant_int
from tensorkiln.dialects.tfl.lite import add, build_op, div, equal, less, logical_and, minimum, mul, select, sub
from tensorkiln.ir import Operation, Value
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()


def _round_half_up(x: Value) -> Value:
    return build_op("floor", add(x, 0.5))


@RULES.op("FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel")
def _lower_fake_quant(op: Operation, x: Value, *bounds: Value) -> Results:
    """Nudges the range so that zero is representable. A constant range stays a `fake_quant`, for the quantizer."""
    low, high = bounds or (lite.constant(float(op[name]), x.scalar) for name in ("min", "max"))
    bits, is_narrow = int(op["num_bits"]), bool(op["narrow_range"])
    require(2 <= bits <= 16, f"num_bits must be from 2 to 16, got {bits}")
    # LiteRT cannot execute a narrow range.
    is_builtin = not (low.rank or high.rank) and (x.constant is not None or not is_narrow)
    if is_builtin and low.constant is not None and high.constant is not None and low.constant < high.constant:
        limits = {"min": low.constant.item(), "max": high.constant.item()}
        return build_op("fake_quant", x, **limits, num_bits=bits, narrow_range=is_narrow)
    quant_min, quant_max = int(is_narrow), 2**bits - 1
    scale = div(sub(high, low), quant_max - quant_min)
    zero_point = _round_half_up(lite.clamp(sub(quant_min, div(low, scale)), quant_min, quant_max))
    nudged_min, nudged_max = mul(sub(quant_min, zero_point), scale), mul(sub(quant_max, zero_point), scale)
    steps = _round_half_up(mul(sub(lite.clamp(x, nudged_min, nudged_max), nudged_min), div(1, scale)))
    return select(logical_and(equal(low, 0), equal(high, 0)), 0, add(mul(steps, scale), nudged_min))


@RULES.op("QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4")
def _lower_quantize_dequantize(op: Operation, x: Value, low: Value, high: Value, width: Value | None = None) -> Results:
    """The zero point is 0, and the end of the range that needs the larger step determines the scale."""
    bits, axis = get_constant_int(width) if width else op["num_bits"], op["axis"]
    require(0 < bits < 63, f"num_bits must be from 1 to 62, got {bits}")
    quant_min, quant_max = (
        (op["narrow_range"] - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if op["signed_input"] else (0, 2**bits - 1)
    )
    if not op["range_given"]:
        axes = get_other_axes(x.rank, [] if axis == -1 else [axis])
        low, high = (lite.reduce(name, x, axes, keep_axes=True) for name in ("reduce_min", "reduce_max"))
    elif axis != -1:
        low, high = (lite.align_to_axis(bound, axis, x.rank) for bound in (low, high))
    largest = float(x.scalar.float_format.max)
    from_low, from_high = (
        select(less(0, mul(end, step)), div(step, end), largest) for end, step in ((low, quant_min), (high, quant_max))
    )
    is_low_limiting = less(from_low, from_high)
    scale, step = minimum(from_low, from_high), select(is_low_limiting, div(low, quant_min or 1), div(high, quant_max))
    if op["range_given"]:
        x = lite.clamp(
            x, select(is_low_limiting, low, mul(step, quant_min)), select(is_low_limiting, mul(step, quant_max), high)
        )
    return mul(
        _round_half_up(mul(x, scale)) if op["round_mode"] == "HALF_UP" else build_op("round", mul(x, scale)), step
    )

"""Elementwise ops on non-quantized values. Most are in elementwise.rules."""

import math
from pathlib import Path

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import BOOL, F32, I32, Scalar
from tensorkiln.lowering.tfl_to_stablehlo.common import apply_activation, has_litert_semantics
from tensorkiln.rewrite import RuleSet

SQRT_HALF, SQRT_8_PI = math.sqrt(0.5), math.sqrt(8 / math.pi)


def check_divisor(divisor: Value, op: Operation) -> Value:
    if divisor.scalar.is_integer:
        hlo.check(divisor.not_equals(0), f"{op.location}: integer division by zero")
    elif op.name == "tfl.floor_div" and has_litert_semantics(op):
        hlo.check(divisor.not_equals(0), f"{op.location}: division by zero")
    return divisor


def check_exponent(exponent: Value, op: Operation) -> Value:
    hlo.check(exponent >= 0, f"{op.location}: an integer is raised to a negative power")
    return exponent


def is_quotient_rounded_up(remainder: Value, divisor: Value) -> Value:
    """Whether the truncating division with this `remainder` and `divisor` exceeds the exact quotient."""
    return remainder.not_equals(0) & ((remainder < 0) ^ (divisor < 0))


def floor_remainder(x: Value, divisor: Value) -> Value:
    remainder = x % divisor
    return hlo.select(is_quotient_rounded_up(remainder, divisor), remainder + divisor, remainder)


def broadcast_row_condition(condition: Value, x: Value) -> Value:
    """A rank-1 `condition` selects entire rows of `x`."""
    return hlo.broadcast_to(condition, x.shape, [0]) if condition.rank == 1 < x.rank else condition


def cast_elements(x: Value, element: Scalar) -> Value:
    if element is BOOL:
        return x if x.scalar is BOOL else x.not_equals(0)
    if x.scalar.kind == "c" and element.kind != "c":
        x = hlo.apply_op("real", x)
    return hlo.convert(x, element)


RULES = RuleSet().load(
    Path(__file__).with_suffix(".rules"), {**vars(hlo), **globals(), "apply_activation": apply_activation}
)


@RULES.on("tfl.bucketize")
def _lower_bucketize(op: Operation) -> Value:
    """Counts the boundaries that are not greater than x."""
    (x,) = op.operands
    boundaries = np.array(op["boundaries"], np.float32)
    require((boundaries[1:] >= boundaries[:-1]).all(), f"the boundaries are not sorted: {op['boundaries']!s:.200}")
    x = x if x.scalar.is_float else hlo.convert(x, F32)
    return hlo.reduce(hlo.convert(~(hlo.expand_dims(x, -1) < boundaries), I32), [-1])


@RULES.on("tfl.fake_quant")
def _lower_fake_quant(op: Operation) -> Value:
    """The range is nudged so that 0 is exactly representable."""
    (x,) = op.operands
    require(
        2 <= op["num_bits"] <= 16 and op["min"] < op["max"],
        f"expected min < max and 2 to 16 bits, got {op['min']}, {op['max']} and {op['num_bits']}",
    )
    low, high = np.float32(op["narrow_range"]), np.float32((1 << op["num_bits"]) - 1)
    scale = (np.float32(op["max"]) - np.float32(op["min"])) / (high - low)
    zero_point = np.floor(np.clip(low - np.float32(op["min"]) / scale, low, high) + np.float32(0.5))
    nudged_min, nudged_max = (low - zero_point) * scale, (high - zero_point) * scale
    quantized = hlo.apply_op("round_nearest_afz", (hlo.clamp(x, nudged_min, nudged_max) - nudged_min) * (1 / scale))
    return quantized * float(scale) + float(nudged_min)

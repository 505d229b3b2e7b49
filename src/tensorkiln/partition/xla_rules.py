"""Legality checks for XLA, and lowerings of `tk` ops to standard StableHLO."""

import numpy as np

from tensorkiln.dialects.stablehlo import CONTROL_FLOW, hlo
from tensorkiln.ir import OPS, Operation, Trait, Value, build_value, compact_array, create_op
from tensorkiln.ir.types import I32, I64, Scalar, Tensor
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()
_HOST_ONLY_OPS = {
    "tk.check": "errors are raised on the host",
    "tk.read_state": "state is stored on the host",
    "tk.write_state": "state is stored on the host",
}
_STABLEHLO_EQUIVALENTS = {
    "tk.quantized_dot": "stablehlo.dot_general",
    "tk.quantized_convolution": "stablehlo.convolution",
}


def check_legality(op: Operation) -> str | None:
    if op.name in _HOST_ONLY_OPS:
        return _HOST_ONLY_OPS[op.name]
    is_standard = op.dialect in ("stablehlo", "chlo") and op.name in OPS and Trait.EFFECT not in op.definition.traits
    if not (is_standard or op.name in RULES) or op.name == "stablehlo.composite":
        return f"XLA has no {op.name}"
    for type in (value.type for value in op.operands + op.results):
        is_static_tensor = isinstance(type, Tensor) and type.is_static and isinstance(type.element, Scalar)
        if not is_static_tensor or 1 < type.element.bits < 8:  # type: ignore[attr-defined]
            return f"a {type} cannot be passed to XLA"
    if op.regions and op.name not in CONTROL_FLOW and any(value.constant is None for value in op.get_captures()):
        return "XLA's scalar regions cannot capture outer values"
    return None


def legalize_function(function: Operation) -> None:
    RULES.apply(function)
    for op in function.walk():
        if op.name in _STABLEHLO_EQUIVALENTS.values() and "algorithm" not in op.attributes:
            op.attributes["precision_config"] = ("HIGHEST", "HIGHEST")  # or a GPU or TPU rounds the operands


def _widen_operands(op: Operation) -> list[Value]:
    return [hlo.convert(operand, I64) for operand in op.operands]


@RULES.on("tk.requantize")
def _lower_requantize(op: Operation) -> Value:
    x, multiplier, shift = _widen_operands(op)
    one = hlo.full_like(x, 1)
    if op["rounding"] == "single":
        return hlo.convert((x * multiplier + (one << (30 - shift))) >> (31 - shift), I32)
    scaled = hlo.convert(hlo.convert(x << hlo.maximum(shift, 0), I32), I64)
    high, right = (scaled * multiplier + (1 << 30)) >> 31, hlo.maximum(-shift, 0)
    return hlo.convert(hlo.apply_op("sign", high) * ((hlo.apply_op("abs", high) + ((one << right) >> 1)) >> right), I32)


@RULES.on("tk.multiply_high")
def _lower_multiply_high(op: Operation) -> Value:
    x, y = _widen_operands(op)
    return hlo.convert(x * y >> 32, I32)


@RULES.on("tk.lookup")
def _lower_lookup(op: Operation) -> Value:
    (index,) = op.operands
    return hlo.take(hlo.constant(op["table"]), hlo.convert(index, I32) - index.scalar.limits[0], 0)


@RULES.on(*_STABLEHLO_EQUIVALENTS, *_STABLEHLO_EQUIVALENTS.values())
def _lower_contraction(op: Operation) -> Value | None:
    """XLA requires both operands in the accumulator type."""
    accumulator_type = op.result.scalar
    if op.dialect == "stablehlo" and all(x.scalar is accumulator_type for x in op.operands):
        return None
    attributes = dict(op.attributes)
    zero_points = [attributes.pop(f"{side}_zero_point", 0) for side in ("lhs", "rhs")]
    operands = [hlo.convert(x, accumulator_type) for x in op.operands]
    centered = [x - zero if zero else x for x, zero in zip(operands, zero_points, strict=True)]
    return create_op(_STABLEHLO_EQUIVALENTS.get(op.name, op.name), centered, [op.result.type], attributes).result


@RULES.on("stablehlo.divide")
def _lower_exact_division(op: Operation) -> Value | None:
    """XLA would multiply by a constant divisor's reciprocal, which can change a later quantizer's rounding."""
    x, divisor = op.operands
    if (
        divisor.constant is None
        or not divisor.scalar.is_float
        or np.all(np.frexp(compact_array(divisor.constant))[0] == 0.5)
    ):
        return None
    return x / build_value("stablehlo.optimization_barrier", divisor)

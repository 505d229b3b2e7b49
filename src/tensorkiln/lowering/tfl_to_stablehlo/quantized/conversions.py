"""Quantization, dequantization and requantization."""

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value, build_value
from tensorkiln.ir.types import F32, I32, Array, Quantized, Scalar, Shape
from tensorkiln.lowering.tfl_to_stablehlo.common import cast_from_storage, get_storage, is_quantized
from tensorkiln.lowering.tfl_to_stablehlo.quantized.fixed import (
    quantize_multiplier,
    rescale,
    round_away,
    truncate_to_int32,
)
from tensorkiln.lowering.tfl_to_stablehlo.quantized.tables import enumerate_values
from tensorkiln.lowering.tfl_to_stablehlo.quantized.values import (
    apply_formula,
    apply_table,
    get_quantized_type,
    get_scale,
    get_scale_32,
    integer_rule,
    narrow_to_storage,
)
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()

# Under this scale ordinary floats overflow int32, and QUANTIZE wraps as the reference kernels do. Above it only
# outliers such as attention masks overflow, and they saturate as in the default kernels.
DEGENERATE_SCALE = 2.0**-24


def broadcast_parameters(parameter_values: Array, type: Quantized, shape: Shape) -> Array:
    """Returns `parameter_values`, the scales or zero points of `type`, in a shape that broadcasts to `shape`."""
    if parameter_values.size == 1 or (parameter_values == parameter_values.flat[0]).all():
        return np.asarray(parameter_values.flat[0])
    if type.axis is not None:
        require(
            shape[type.axis :][:1] == (parameter_values.size,),
            f"{parameter_values.size} scales for axis {type.axis} of {shape}",
        )
        return parameter_values.reshape([-1 if axis == type.axis else 1 for axis in range(len(shape))])
    require(
        parameter_values.ndim == len(shape), f"scales of shape {parameter_values.shape} for a tensor of shape {shape}"
    )
    for axis, size in type.blocks:
        require(
            parameter_values.shape[axis] * size == shape[axis],
            f"{parameter_values.shape[axis]} blocks of size {size} do not match axis {axis} of shape {shape}",
        )
        parameter_values = parameter_values.repeat(size, axis)
    return parameter_values


def dequantize_value(x: Value) -> Value:
    """Returns `x` unchanged if it is not quantized."""
    if not isinstance(type := x.element, Quantized):
        return x
    quantized = get_storage(x)
    if type.zero_points.any():
        quantized = hlo.convert(quantized, I32) - broadcast_parameters(type.zero_points, type, x.shape)
    return hlo.convert(quantized, F32) * broadcast_parameters(type.scales, type, x.shape)


def round_and_clamp(x: Value, low: hlo.Operand, high: hlo.Operand, element: Scalar = I32) -> Value:
    """Clamps `x` to [low, high] and rounds it to an integer, with ties away from zero."""
    return hlo.convert(hlo.apply_op("round_nearest_afz", hlo.clamp(x, low, high)), element)


def round_with_overflow(x: Value) -> Value:
    """Rounds ties away from zero and casts as x86-64 does: NaN and values outside int32 become INT32_MIN."""
    integral = hlo.apply_op("round_nearest_afz", x)
    return hlo.convert(hlo.select(hlo.apply_op("abs", integral) < 2.0**31, integral, -(2.0**31)), I32)


@RULES.on("tfl.dequantize")
def _lower_dequantize(op: Operation) -> Value | None:
    (x,) = op.operands
    return hlo.convert(dequantize_value(x), op.result.scalar) if is_quantized(x) and op.result.scalar.is_float else None


@RULES.on("tfl.quantize")
def _lower_quantize(op: Operation) -> Value | None:
    (x,), type = op.operands, op.result.element
    if not isinstance(type, Quantized):
        return None
    if is_quantized(x):
        rescale_factor = quantize_multiplier(get_scale(x) / get_scale(type))
        return apply_formula(lambda quantized: rescale(quantized, rescale_factor), [x], type)
    require(x.scalar.is_float, f"cannot quantize {x.element}")
    scales, zero_points = (
        broadcast_parameters(parameter_values, type, x.shape) for parameter_values in (type.scales, type.zero_points)
    )
    low, high = type.storage.limits
    real = hlo.convert(x, F32) / scales
    if type.storage.bits <= 16 and scales.min() < DEGENERATE_SCALE:
        quantized = hlo.clamp(round_with_overflow(real) + zero_points, low, high)
    else:
        quantized = round_and_clamp(real, low - zero_points, high - zero_points) + zero_points
    return cast_from_storage(hlo.convert(quantized, type.storage), type)


@RULES.on("tfl.concatenation", "tfl.pack")
def _unify_scales(op: Operation) -> Value | None:
    """Requantizes 8-bit operands to the result's scale, in float, as LiteRT's uint8 CONCATENATION does."""
    type = op.result.element
    if not (isinstance(type, Quantized) and type.storage.bits == 8) or all(x.element == type for x in op.operands):
        return None

    def requantize_operand(part: Value) -> Value:
        require(part.scalar is type.storage, f"cannot concatenate {part.scalar} into {type.storage}")
        ratio = get_scale_32(part) * (1 / get_scale_32(type))
        quantized = (
            enumerate_values(part.scalar).astype(np.float32) * ratio + -get_quantized_type(part).zero_point * ratio
        )
        return apply_table(part, narrow_to_storage(truncate_to_int32(round_away(quantized)), type), type)

    parts = [part if part.element == type else requantize_operand(part) for part in op.operands]
    return build_value(op.name, *parts, type=op.result.type, **op.attributes)


@integer_rule(RULES, "reduce_max", "reduce_min")
def _check_same_scale(op: Operation) -> None:
    result_type, input_type = get_quantized_type(op.result), get_quantized_type(op.operands[0])
    require(
        (result_type.scale, result_type.zero_point) == (input_type.scale, input_type.zero_point),
        f"the result needs its input's scale and zero point, got {result_type} and {input_type}",
    )

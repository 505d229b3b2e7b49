"""Predicates and accessors for the `tfl` rewrite rules."""

import math
from typing import NamedTuple

import numpy as np

from tensorkiln.ir import Operation, Value, get_splat_value
from tensorkiln.ir.types import F32, Array, Scalar

ACTIVATION = "fused_activation_function"


class QuantizationGrid(NamedTuple):
    low: float
    high: float
    step: float


def compute_quantization_grid(fake_quant: Operation) -> QuantizationGrid | None:
    """Returns the range and step of `fake_quant`, nudged so that zero is representable; None if they are invalid."""
    quant_min, quant_max = int(bool(fake_quant["narrow_range"])), 2 ** fake_quant["num_bits"] - 1
    low, high = np.float32(fake_quant["min"]), np.float32(fake_quant["max"])  # a symmetric range is a tie in float64
    if quant_max <= quant_min or not 0 < (step := (high - low) / (quant_max - quant_min)) < math.inf:
        return None
    zero_point = min(max(math.floor(float(quant_min - low / step) + 0.5), quant_min), quant_max)
    return QuantizationGrid(float((quant_min - zero_point) * step), float((quant_max - zero_point) * step), float(step))


def is_float(*values: Value) -> bool:
    return all(value.element is F32 for value in values)


def is_unquantized(value: Value) -> bool:
    return isinstance(value.element, Scalar)


def has_no_activation(*values: Value) -> bool:
    """Whether none of the ops that define `values` has a fused activation."""
    return all(value.op is None or value.op.attributes.get(ACTIVATION, "NONE") == "NONE" for value in values)


def is_finite(value: Value) -> bool:
    """Whether `value` is a constant of finite floats, so that a sum or product with it may be reassociated."""
    return value.element is F32 and value.constant is not None and bool(np.isfinite(value.constant).all())


def is_invertible(value: Value) -> bool:
    """Whether multiplying by `1 / value` equals dividing by `value`, up to the last bit."""
    return is_finite(value) and bool((np.abs(np.log2(np.abs(get_constant_array(value)).clip(1e-38))) < 100).all())


def is_near(value: Value | float, number: float) -> bool:
    """Whether `value` is a splat constant equal to `number` within a relative tolerance of 1e-5."""
    splat_value = get_splat_value(value.constant) if isinstance(value, Value) else value
    return splat_value is not None and math.isclose(splat_value, number, rel_tol=1e-5)


def is_shape_preserved(x: Value, other: Value) -> bool:
    """Whether broadcasting with `other` preserves the shape of `x`, for all values of the dynamic dimensions."""
    shape, other_shape = x.partial_shape, other.partial_shape
    if other_shape == () or shape is None or other_shape is None or len(other_shape) > len(shape):
        return other_shape == ()
    return all(
        extent is not None and extent in (1, x_extent)
        for x_extent, extent in zip(shape[::-1], other_shape[::-1], strict=False)
    )


def is_shape_preserved_by_constants(x: Value, *ops: Operation) -> bool:
    """Whether broadcasting with the constant operands of `ops` preserves the shape of `x`."""
    return all(is_shape_preserved(x, operand) for op in ops for operand in op.operands if operand.constant is not None)


def is_last_axis(axes: Value, x: Value) -> bool:
    return x.partial_shape is not None and get_constant_ints(axes) in ((-1,), (x.rank - 1,))


def get_constant_ints(value: Value) -> tuple[int, ...] | None:
    return None if value.constant is None else tuple(map(int, value.constant.flat))


def get_constant_array(constant: Value) -> Array:
    assert constant.constant is not None
    return constant.constant

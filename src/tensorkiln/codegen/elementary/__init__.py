"""Elementary functions as vector code, with no libm: within 3 ULP in f32 and f64, with IEEE's special cases."""

from collections.abc import Callable

from tensorkiln.codegen.elementary import exponential, floats, narrow, power, trigonometric
from tensorkiln.dialects.kernel import k
from tensorkiln.ir import Value, get_splat_value


def _wrap_emitter(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda kernel, op, *operands: function(*operands)


# By op name: (kernel, op, *operands) -> the result, or None to use the op's default lowering.
EMITTERS: dict[str, Callable[..., Value | None]] = {
    "stablehlo.exponential": _wrap_emitter(exponential.emit_exp),
    "stablehlo.exponential_minus_one": _wrap_emitter(exponential.emit_expm1),
    "stablehlo.exp2": _wrap_emitter(exponential.emit_exp2),
    "stablehlo.logistic": _wrap_emitter(exponential.emit_logistic),
    "stablehlo.tanh": _wrap_emitter(exponential.emit_tanh),
    "stablehlo.log": _wrap_emitter(exponential.emit_log),
    "stablehlo.log_plus_one": _wrap_emitter(exponential.emit_log1p),
    "stablehlo.log2": _wrap_emitter(exponential.emit_log2),
    "stablehlo.fma": lambda kernel, op, x, y, z: floats.emit_fma(kernel.target, x, y, z),
    "stablehlo.cbrt": _wrap_emitter(power.emit_cbrt),
    "stablehlo.rsqrt": _wrap_emitter(lambda x: 1 / k.apply_op("sqrt", x)),
    "stablehlo.power": lambda kernel, op, x, y: power.emit_power(
        kernel.target, x, y, get_splat_value(op.operands[1].constant)
    ),
    "stablehlo.remainder": lambda kernel, op, x, y: power.emit_remainder(x, y) if x.scalar.is_float else None,
    "stablehlo.sine": lambda kernel, op, x: trigonometric.emit_sine(kernel, x),
    "stablehlo.cosine": lambda kernel, op, x: trigonometric.emit_cosine(kernel, x),
    "stablehlo.tan": lambda kernel, op, x: trigonometric.emit_tan(kernel, x),
    "stablehlo.atan2": _wrap_emitter(trigonometric.emit_atan2),
    "stablehlo.reduce_precision": lambda kernel, op, x: narrow.reduce_precision(
        x, op["exponent_bits"], op["mantissa_bits"]
    ),
}

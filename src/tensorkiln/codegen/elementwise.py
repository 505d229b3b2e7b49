"""The elementwise ops on a kernel's scalars and vectors, with every edge case defined."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.codegen import elementary
from tensorkiln.codegen.elementary import floats, narrow
from tensorkiln.codegen.kernel import Kernel
from tensorkiln.dialects.kernel import k
from tensorkiln.ir import Block, Operation, Value, compact_array
from tensorkiln.ir.types import BOOL, F64, I8, I32, U8, Scalar, get_integer_type, get_scalar_type, vector


def load(pointer: Value, element: Scalar, lanes: int = 1, count: int | None = None, is_constant: bool = False) -> Value:
    """In memory, a boolean is a byte."""
    loaded = (k.load_constant if is_constant else k.load)(
        pointer, vector(lanes, U8 if element is BOOL else element), count
    )
    return loaded.not_equals(0) if element is BOOL else loaded


def store(pointer: Value, value: Value, count: int | None = None) -> None:
    k.store(pointer, k.convert(value, U8) if value.scalar is BOOL else value, count)


def constant(number: object, element: Scalar, lanes: int = 1) -> Value:
    return k.constant(number, vector(lanes, element))


def emit_op(kernel: Kernel, op: Operation, operands: Sequence[Value]) -> Value:
    """Emits `op` on `operands`, which have equal lane counts."""
    if op.name == "tk.lookup":
        return _emit_lookup(kernel, operands[0], op["table"])
    if op.name in elementary.EMITTERS and (result := elementary.EMITTERS[op.name](kernel, op, *operands)):
        return result
    if op.name in _OP_EMITTERS:
        return _OP_EMITTERS[op.name](op, *operands)
    if op.name not in _OPERAND_EMITTERS:
        raise op.make_unsupported_error(f"this op on {op.operands[0].element}")
    return _OPERAND_EMITTERS[op.name](*operands)


def is_high_latency(op: Operation) -> bool:
    return op.name in elementary.EMITTERS or op.name == "tk.lookup"


def call_region(kernel: Kernel, block: Block, arguments: Sequence[Value]) -> list[Value]:
    """Applies a region of ops on scalars, such as a reduction's, to each lane."""
    values, lanes = dict(zip(block.arguments, arguments, strict=True)), arguments[0].lanes

    def emit_value(value: Value) -> Value:
        if value not in values:
            op = value.op
            if op is None or value.size != 1 or (op.block is not block and value.constant is None):
                raise block.terminator.make_unsupported_error(
                    "a region that uses tensors, or computed values from outside,"
                )
            if value.constant is not None:
                values[value] = constant(value.constant.reshape(()), value.scalar, lanes)
            elif op.name in ("stablehlo.reshape", "stablehlo.broadcast_in_dim"):
                values[value] = emit_value(op.operands[0])
            else:
                values[value] = emit_op(kernel, op, [emit_value(operand) for operand in op.operands])
        return values[value]

    return [emit_value(result) for result in block.terminator.operands]


def _emit_lookup(kernel: Kernel, x: Value, table: np.ndarray) -> Value:
    by_bits = np.roll(table, x.scalar.limits[0])
    element, bits = get_scalar_type(table.dtype), k.bitcast(x, get_integer_type(x.scalar.bits, signed=False))
    if element.size > 1 or bits.scalar is not U8:
        result = k.gather(kernel.get_table(by_bits), k.convert(bits, I32), U8 if element is BOOL else element)
    else:
        result = k.build_pure("lookup", bits.type, kernel.get_table(by_bits), bits)
    return result.not_equals(0) if element is BOOL else k.build_pure("bitcast", vector(x.lanes, element), result)


def _create_min_max_emitter(name: str, on_booleans: str) -> Callable[[Value, Value], Value]:
    def emit_min_max(x: Value, y: Value) -> Value:
        if x.scalar is BOOL:
            return k.apply_op(on_booleans, x, y)
        for bound, other in ((y, x), (x, y)):
            if not x.scalar.is_float or ((number := k.get_splat_value(bound)) is not None and number == number):
                return k.apply_op(name, bound, other)
        return k.select(x.not_equals(x), x, k.apply_op(name, x, y))

    return emit_min_max


def _emit_divide(name: str, x: Value, y: Value) -> Value:
    if x.scalar.is_float or k.get_splat_value(y) not in (None, 0, -1):
        return k.apply_op(name, x, y)
    is_zero = y.equals(0)
    is_unsafe = is_zero | (y.equals(-1) & x.equals(x.scalar.limits[0])) if x.scalar.kind == "i" else is_zero
    return k.select(is_zero, -1 if name == "divide" else x, k.apply_op(name, x, k.select(is_unsafe, 1, y)))


def _emit_shift(name: str, signed: bool, op: Operation, x: Value, amount: Value) -> Value:
    bits, constant_amount = x.scalar.bits, op.operands[1].constant
    source = k.bitcast(x, get_integer_type(bits, signed))
    if (
        constant_amount is not None
        and 0 <= compact_array(constant_amount).min() <= compact_array(constant_amount).max() < bits
    ):
        return k.bitcast(k.apply_op(name, source, k.bitcast(amount, source.scalar)), x.scalar)
    amount = k.bitcast(amount, get_integer_type(bits, signed=False))
    shifted = k.apply_op(name, source, k.bitcast(k.minimum(amount, bits - 1), source.scalar))
    return k.bitcast(shifted if signed else k.select(amount < bits, shifted, 0), x.scalar)


def _emit_sign(x: Value) -> Value:
    return k.select(x > 0, 1, k.select(x < 0, -1, x))


def _round_away(x: Value) -> Value:
    """Adding the largest float below 0.5 rounds up exactly the fractions that are at least 0.5."""
    half = np.nextafter(x.scalar.dtype.type(0.5), x.scalar.dtype.type(0))
    return floats.multiply_by_sign(k.apply_op("floor", floats.emit_abs(x) + float(half)), x)


def convert(x: Value, element: Scalar) -> Value:
    x = narrow.widen_to_arithmetic(x)
    if element.arithmetic is not element:
        if x.scalar.is_float and element.is_integer:
            x = k.clamp(x, *element.limits)
        return narrow.narrow_to_storage(
            x if x.scalar is F64 and element.is_float else convert(x, element.arithmetic), element
        )
    if element is BOOL and x.scalar is not BOOL:
        return x.not_equals(0)
    if not (x.scalar.is_float and element.is_integer):
        return k.convert(x, element)
    (low, high), float_type = element.limits, x.scalar.dtype.type
    below_high = float(np.nextafter(float_type(high + 1), float_type(0)))
    converted = k.convert(k.clamp(k.select(x.equals(x), x, 0), float(low), below_high), element)
    is_exact = int(below_high) == high
    return converted if is_exact else k.select(x > below_high, constant(high, element, x.lanes), converted)


def _emit_saturating_convert(x: Value, element: Scalar) -> Value | None:
    """Moves a clamp after a saturating conversion to bytes, where a vector has more lanes."""
    upper = x.get_defining_op("k.minimum")
    lower = upper.operands[1].get_defining_op("k.maximum") if upper else None
    if upper is None or lower is None or x.scalar is not I32 or element not in (I8, U8):
        return None
    (type_min, type_max), low, high = (
        element.limits,
        k.get_splat_value(lower.operands[0]),
        k.get_splat_value(upper.operands[0]),
    )
    if low is None or high is None or not type_min <= low <= high <= type_max:
        return None
    narrow = k.build_pure("saturate", vector(x.lanes, element), lower.operands[1])
    narrow = k.maximum(low, narrow) if low > type_min else narrow
    return k.minimum(high, narrow) if high < type_max else narrow


def _emit_compare(op: Operation, x: Value, y: Value) -> Value:
    if op["compare_type"] == "TOTALORDER" and x.scalar.is_float:
        signed = get_integer_type(x.scalar.bits)
        x, y = (bits ^ (bits >> signed.bits - 1 & signed.limits[1]) for bits in (k.bitcast(v, signed) for v in (x, y)))
    return k.apply_op(op["comparison_direction"], x, y)


def _emit_multiply(op: Operation, x: Value, y: Value) -> Value:
    if op.attributes.get("tk.rounds"):
        return k.build_pure("multiply", x.type, x, y, rounds=True)
    return k.apply_op("and" if x.scalar is BOOL else "multiply", x, y)


maximum, minimum = _create_min_max_emitter("maximum", "or"), _create_min_max_emitter("minimum", "and")
_SAME_NAME = ("subtract", "negate", "and", "or", "xor", "not", "sqrt", "floor", "ceil")
_RENAMED = {"round_nearest_even": "round_even", "popcnt": "popcount", "count_leading_zeros": "leading_zeros"}
_OPERAND_EMITTERS: dict[str, Callable[..., Value]] = {
    **{
        f"stablehlo.{name}": functools.partial(k.apply_op, _RENAMED.get(name, name))
        for name in (*_SAME_NAME, *_RENAMED)
    },
    "stablehlo.add": lambda x, y: k.apply_op("or" if x.scalar is BOOL else "add", x, y),
    "stablehlo.divide": functools.partial(_emit_divide, "divide"),
    "stablehlo.remainder": functools.partial(_emit_divide, "remainder"),
    "stablehlo.maximum": maximum,
    "stablehlo.minimum": minimum,
    "stablehlo.clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "stablehlo.abs": lambda x: x if x.scalar.kind in "bu" else k.apply_op("abs", x),
    "stablehlo.sign": _emit_sign,
    "stablehlo.round_nearest_afz": _round_away,
    "stablehlo.is_finite": lambda x: k.apply_op("abs", x) < np.inf,
    "stablehlo.select": k.select,
    "tk.multiply_high": lambda x, *operands: k.build_pure("multiply_high", x.type, x, *operands),
}
_OP_EMITTERS: dict[str, Callable[..., Value]] = {
    "stablehlo.multiply": _emit_multiply,
    "stablehlo.compare": _emit_compare,
    "stablehlo.shift_left": functools.partial(_emit_shift, "shift_left", False),
    "stablehlo.shift_right_logical": functools.partial(_emit_shift, "shift_right", False),
    "stablehlo.shift_right_arithmetic": functools.partial(_emit_shift, "shift_right", True),
    "stablehlo.convert": lambda op, x: _emit_saturating_convert(x, op.result.scalar) or convert(x, op.result.scalar),
    "stablehlo.bitcast_convert": lambda op, x: k.bitcast(x, op.result.scalar),
}

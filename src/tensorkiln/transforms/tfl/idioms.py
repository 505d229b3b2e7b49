"""Matching activation functions that are decomposed into products, with the factors in any order."""

import math

from tensorkiln.ir import Value, get_splat_value
from tensorkiln.transforms.tfl.conditions import ACTIVATION, has_no_activation, is_near

MAX_DEPTH = 4


def factorize_product(value: Value, depth: int = 0) -> tuple[float, list[Value]]:
    """Returns `value` as a scalar coefficient and a list of non-constant factors."""
    if value.partial_shape == () and (number := get_splat_value(value.constant)) is not None:
        return number, []
    parts: tuple[Value, ...] = ()
    if (op := value.op) is not None and has_no_activation(value) and depth < MAX_DEPTH:
        is_cube = op.name == "tfl.pow" and op.operands[1].partial_shape == () and is_near(op.operands[1], 3)
        parts = (
            op.operands if op.name == "tfl.mul" else op.operands[:1] * (3 if is_cube else 2 * (op.name == "tfl.square"))
        )
    factorizations = [factorize_product(part, depth + 1) for part in parts] or [(1.0, [value])]
    return math.prod(number for number, _ in factorizations), [x for _, values in factorizations for x in values]


def _match_add_scalar(total: Value, number: float, activation: str = "NONE") -> Value | None:
    """Returns x if `total` is `x + number` with the fused `activation`."""
    if (op := total.get_defining_op("tfl.add")) is not None and op[ACTIVATION] == activation:
        for x, other in (op.operands, op.operands[::-1]):
            if other.partial_shape == () and is_near(other, number):
                return x
    return None


def _match_gated_product(product: Value, coefficient: float) -> list[tuple[Value, Value]]:
    """Returns the (x, gate) pairs for which `product` is `coefficient * x * gate`."""
    number, values = factorize_product(product)
    if len(values) != 2 or not is_near(number, coefficient):
        return []
    return [(values[0], values[1]), (values[1], values[0])]


def match_hard_swish(product: Value) -> Value | None:
    """Returns x if `product` is `x * relu6(x + 3) / 6`."""
    return next(
        (x for x, gate in _match_gated_product(product, 1 / 6) if _match_add_scalar(gate, 3, "RELU6") is x), None
    )


def match_gelu(product: Value) -> Value | None:
    """Returns x if `product` is `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`."""
    for x, gate in _match_gated_product(product, 0.5):
        if (addend := _match_add_scalar(gate, 1)) is None or (tanh := addend.get_defining_op("tfl.tanh")) is None:
            continue
        number, values = factorize_product(tanh.operands[0])
        if len(values) == 1 and is_near(number, math.sqrt(2 / math.pi)) and _is_cubic(values[0], x):
            return x
    return None


def _is_cubic(total: Value, x: Value) -> bool:
    if (op := total.get_defining_op("tfl.add")) is None or not has_no_activation(total) or x not in op.operands:
        return False
    number, values = factorize_product(op.operands[op.operands[0] is x])
    return values == [x] * 3 and is_near(number, 0.044715)

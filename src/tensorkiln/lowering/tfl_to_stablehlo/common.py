"""Utilities shared by the lowering rules.

A value keeps its quantized type until its last user is lowered: it is a `quant.scast` of the computed integers.
A rule reads the parameters from `operand.element`, computes on `get_storage(operand)`, and returns
`cast_from_storage(...)`.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tensorkiln.analysis.domain import AbstractInteger
from tensorkiln.dialects import func
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value, build_value, create_op
from tensorkiln.ir.types import I64, NONE, Array, Quantized, Tensor, Type

CUSTOM = "tfl.custom."  # during lowering, a custom op is named with this prefix and its custom_code

LITERT_MARKER = "tfl.description"  # the .tflite reader sets this module attribute

ACTIVATION_BOUNDS = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
}

REDUCTION_COMBINERS = {
    "tfl.sum": "add",
    "tfl.mean": "add",
    "tfl.reduce_prod": "multiply",
    "tfl.reduce_max": "maximum",
    "tfl.reduce_min": "minimum",
    "tfl.reduce_any": "or",
    "tfl.reduce_all": "and",
    "tfl.arg_max": "maximum",
    "tfl.arg_min": "minimum",
}


def has_litert_semantics(op: Operation) -> bool:
    """Whether the op was read from a .tflite file. Otherwise it follows TensorFlow where the two differ."""
    return LITERT_MARKER in func.get_module(op).attributes


def is_quantized(value: Value) -> bool:
    return isinstance(value.element, Quantized)


def get_storage(value: Value) -> Value:
    """Returns the stored integers of `value`, or `value` itself if it is not quantized."""
    if not is_quantized(value):
        return value
    if (cast := value.get_defining_op("quant.scast")) and not is_quantized(cast.operands[0]):
        return cast.operands[0]
    return build_value("quant.scast", value, type=Tensor(value.partial_shape, value.scalar))


def cast_from_storage(value: Value, element: Type) -> Value:
    """Casts the stored integers `value` to `element` if that is a quantized type, else returns `value`."""
    if not isinstance(element, Quantized):
        return value
    require(value.scalar is element.storage, f"expected {element.storage} elements, not {value.element}")
    return build_value("quant.scast", get_storage(value), type=Tensor(value.partial_shape, element))


def get_optional_operand(operand: Value) -> Value | None:
    return None if operand.type == NONE else operand


def require_constant(op: Operation, operand: Value) -> Array:
    """Returns the elements of `operand`, which must be a compile-time constant."""
    if (array := get_storage(operand).constant) is None:
        names, index = op.definition.operands, op.operands.index(operand)
        operand_name = names[index] if index < len(names) and names[index].isidentifier() else index
        raise op.make_unsupported_error(f"a value of its operand '{operand_name}' that depends on the data")
    return array


def require_constant_ints(op: Operation, operand: Value) -> tuple[int, ...]:
    """Returns the constant `operand` as a short tuple of integers, such as a shape or axes."""
    array = require_constant(op, operand)
    require(operand.scalar.is_integer and array.size <= 1 << 16, f"expected at most 65536 integers, got {operand.type}")
    return hlo.to_ints(array.flat)


def require_constant_int(op: Operation, operand: Value) -> int:
    require(operand.size == 1, f"expected one integer, not a {operand.type}")
    return require_constant_ints(op, operand)[0]


def apply_activation(x: Value, function: str) -> Value:
    """Applies the fused activation `function` to the non-quantized `x`."""
    if function == "TANH":
        return hlo.apply_op("tanh", x)
    if function == "SIGN_BIT":
        return hlo.convert(hlo.apply_op("LT", x, 0), x.scalar)
    require(function in ACTIVATION_BOUNDS, f"unknown fused activation {function}")
    low, high = ACTIVATION_BOUNDS[function]
    x = x if low == -math.inf else hlo.maximum(x, max(low, x.scalar.limits[0]))
    return x if high == math.inf else hlo.minimum(x, high)


def replace_nan(x: Value, replacement: Any) -> Value:
    return hlo.select(x.equals(x), x, replacement) if x.scalar.is_float else x


def update_state(operand: Value, new: Value) -> None:
    """Writes `new` to the state that `operand` reads. Does nothing if `operand` is not a variable."""
    if read := get_storage(operand).get_defining_op("tk.read_state"):
        value = hlo.reshape(get_storage(new), operand.shape)
        require(value.scalar is operand.scalar, f"expected a state value of {operand.element}, got {value.element}")
        create_op("tk.write_state", [value], attributes={"name": read["name"]})


def parse_custom_options(
    op: Operation, name: str = "custom_option", string_keys: Collection[str] = ()
) -> dict[str, Any]:
    """Returns the numeric entries of the flexbuffer map in the attribute `name`, and the entries `string_keys`."""
    from flatbuffers import flexbuffers

    try:
        table = flexbuffers.GetRoot(op[name]).AsMap
        require(len(table) <= len(op[name]), f"{len(table)} keys in {len(op[name])} bytes")
        items = {key.AsKey: item for key, item in zip(table.Keys, table.Values, strict=True)}
        numbers = {key: item.Value for key, item in items.items() if item.IsNumeric or item.IsBool}
        return numbers | {key: items[key].AsString for key in string_keys}
    except Exception:  # the library raises many exception types on corrupt data
        raise op.make_error("its options are not a flexbuffer map") from None


def check_index_bounds(indices: Value, limits: int | Sequence[int], location: str) -> None:
    """Emits a run-time check that `indices` are in [0, limit). A sequence of `limits` applies along the last axis."""
    require(indices.scalar.is_integer, f"indices must be integers, not {indices.element}")
    max_indices = np.minimum(np.asarray(limits, object) - 1, indices.scalar.limits[1])
    hlo.check((indices >= 0) & (indices <= np.asarray(max_indices, np.int64)), f"{location}: an index is out of range")


def materialize_integer(integer: AbstractInteger) -> Value:
    """Builds an i64 scalar with the value of `integer`, which must be a constant or have a symbol."""
    if integer.source is None:
        return hlo.constant(int(integer), I64)
    element = hlo.slice_axis(hlo.reshape(integer.source, [-1]), 0, integer.position, integer.position + 1)
    symbol = hlo.convert(hlo.reshape(element, ()), I64)
    return symbol + integer.offset if integer.offset else symbol


def materialize_vector(integers: Sequence[AbstractInteger]) -> Value:
    if any(integer.source for integer in integers):
        return hlo.concatenate([hlo.reshape(materialize_integer(integer), [1]) for integer in integers], 0)
    return hlo.constant(list(map(int, integers)), I64)

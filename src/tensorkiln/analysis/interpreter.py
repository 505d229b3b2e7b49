"""The traversal: demand-driven abstract interpretation from a value to its operands, memoized within one query.

A small tensor is an object array with one `AbstractInteger` per element. A tensor that is large, or whose shape is
dynamic, has a summary instead: one `AbstractInteger` without a symbol, whose interval contains every element.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorkiln.analysis.domain import UNKNOWN, AbstractInteger, join_intervals, make_constant, make_interval
from tensorkiln.ir import Operation, Value, compact_array
from tensorkiln.ir.types import Array, Scalar, Tensor, get_storage_type

MAX_DEPTH = 24

type AbstractTensor = Array | AbstractInteger
type Evaluate = Callable[[Value], AbstractTensor]
# Maps an op, and a callback that evaluates its operands, to its result or to a tuple of results.
type TransferFunction = Callable[[Operation, Evaluate], AbstractTensor | tuple[Array, ...]]


def interpret_value(root: Value, table: Mapping[str, TransferFunction], max_element_count: int) -> AbstractTensor:
    """Tensors of more than `max_element_count` elements are summarized. Each other element is a constant or has a
    symbol, which is the element itself if no transfer function relates it to an operand."""
    cache: dict[Value, AbstractTensor] = {}

    def evaluate_cached(value: Value, depth: int) -> AbstractTensor:
        if value not in cache:
            cache[value] = evaluate_uncached(value, depth)
        return cache[value]

    def evaluate_uncached(value: Value, depth: int) -> AbstractTensor:
        if (scalar := get_storage_type(value.element)) is None or scalar.kind not in "biu":
            return UNKNOWN
        if (array := value.constant) is not None:
            if array.size <= max_element_count:
                return make_array([make_constant(int(number)) for number in array.flat]).reshape(array.shape)
            return make_interval(int(compact_array(array).min()), int(compact_array(array).max()))
        result: Any = UNKNOWN
        if (op := value.op) and op.name in table and depth < MAX_DEPTH and _is_interpretable(op, value):
            try:
                result = table[op.name](op, lambda operand: evaluate_cached(operand, depth + 1))
                result = result[op.results.index(value)] if isinstance(result, tuple) else result
            except ValueError, IndexError, OverflowError:  # an axis or index that is invalid or not constant
                result = UNKNOWN
        if isinstance(result, AbstractInteger) or result.size > max_element_count:
            summary = _wrap_interval(summarize_tensor(result), scalar)
            if not (isinstance(value.type, Tensor) and value.type.is_static) or value.size > max_element_count:
                return summary
            result = np.full(value.shape, summary, object)
        elements = [_bind_symbol(element, value, position) for position, element in enumerate(result.flat)]
        return make_array(elements).reshape(result.shape)

    return evaluate_cached(root, 0)


def _is_interpretable(op: Operation, result: Value) -> bool:
    has_activation = op.attributes.get("fused_activation_function", "NONE") != "NONE"
    return (
        isinstance(result.element, Scalar)
        and not has_activation
        and op.definition.accepts_operand_count(len(op.operands))
    )


def _wrap_interval(integer: AbstractInteger, scalar: Scalar) -> AbstractInteger:
    """A result that may overflow its type can be any value of that type."""
    low, high = scalar.limits
    return (
        make_interval(integer.low, integer.high)
        if low <= integer.low and integer.high <= high
        else make_interval(low, high)
    )


def _bind_symbol(element: AbstractInteger, value: Value, position: int) -> AbstractInteger:
    interval = _wrap_interval(element, value.scalar)
    if interval.constant is not None:
        return interval
    if element.source and is_index_type(element.source.scalar) and is_index_type(value.scalar):
        return AbstractInteger(interval.low, interval.high, element.offset, element.source, element.position)
    return AbstractInteger(interval.low, interval.high, 0, value, position)


def is_index_type(scalar: Scalar) -> bool:
    """Symbols propagate only through the types that hold shapes and indices."""
    return scalar.kind == "i" and scalar.bits >= 32


def make_array(elements: Any) -> Array:
    return np.asarray(elements, object)


def summarize_tensor(tensor: AbstractTensor) -> AbstractInteger:
    return tensor if isinstance(tensor, AbstractInteger) else join_intervals(*tensor.flat)


# Constructors of transfer functions.


def define_table(rows: Mapping[str, TransferFunction], prefix: str = "") -> dict[str, TransferFunction]:
    """Each key of `rows` lists the names of the ops that share a transfer function."""
    return {prefix + name: function for names, function in rows.items() for name in names.split()}


def define_elementwise(function: Callable[..., AbstractInteger]) -> TransferFunction:
    """`function` maps one element of each operand to one of the result. Operands broadcast."""

    def apply_transfer(op: Operation, evaluate: Evaluate) -> AbstractTensor:
        operands = list(map(evaluate, op.operands))
        if any(isinstance(operand, AbstractInteger) for operand in operands):
            return function(*map(summarize_tensor, operands))
        return make_array(np.frompyfunc(function, len(operands), 1)(*operands))

    return apply_transfer


def define_array_function(function: Callable[..., Any]) -> TransferFunction:
    """`function` maps the op and its operands' arrays to an array, to a tuple with each result's, or to None."""

    def apply_transfer(op: Operation, evaluate: Evaluate) -> AbstractTensor | tuple[Array, ...]:
        operands = list(map(evaluate, op.operands))
        if any(isinstance(x, AbstractInteger) for x in operands) or (result := function(op, *operands)) is None:
            return UNKNOWN
        return tuple(map(make_array, result)) if isinstance(result, tuple) else make_array(result)

    return apply_transfer

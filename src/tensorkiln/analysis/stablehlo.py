"""Index values and integer ranges in StableHLO and `tk`, where shapes are static.

Symbols propagate through conversions between index types, on the assumption that index arithmetic does not wrap.
Intervals make no such assumption.
"""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from tensorkiln.analysis.domain import UNKNOWN, AbstractInteger, apply_monotone, join_intervals, make_interval
from tensorkiln.analysis.interpreter import (
    AbstractTensor,
    Evaluate,
    TransferFunction,
    define_elementwise,
    define_table,
    interpret_value,
    is_index_type,
    make_array,
    summarize_tensor,
)
from tensorkiln.errors import RequirementError
from tensorkiln.ir import Operation, Value, compact_array
from tensorkiln.ir.types import Array

MAX_ELEMENT_COUNT = 1 << 10


def _define_movement(function: Callable[..., Array | None] = lambda *_: None) -> TransferFunction:
    """For an op that copies its operands' elements. If `function` returns None, their intervals are joined."""

    def apply_transfer(op: Operation, evaluate: Evaluate) -> AbstractTensor:
        operands = list(map(evaluate, op.operands))
        is_small = is_index_tensor(op.result) and not any(isinstance(x, AbstractInteger) for x in operands)
        result = function(op, *operands) if is_small else None
        return join_intervals(*map(summarize_tensor, operands)) if result is None else make_array(result)

    return apply_transfer


def _define_magnitude_bound(function: Callable[..., int]) -> TransferFunction:
    """`function` maps the op and its operands' maximum absolute values to that of the result."""

    def apply_transfer(op: Operation, evaluate: Evaluate) -> AbstractTensor:
        bound = function(op, *(summarize_tensor(evaluate(operand)).magnitude for operand in op.operands))
        return make_interval(-bound, bound)

    return apply_transfer


def _evaluate_slice(op: Operation, x: Array) -> Array:
    return x[tuple(map(slice, op["start_indices"], op["limit_indices"], op["strides"]))]


def _evaluate_gather(op: Operation, x: Array, indices: Array) -> Array | None:
    """For constant indices, and slices that have size 1 along the indexed axes and cover the others."""
    axes, offset_axes, shape = op["start_index_map"], op["offset_dims"], op.result.shape
    slice_sizes = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if op["operand_batching_dims"] or tuple(op["slice_sizes"]) != slice_sizes or any(i.source for i in indices.flat):
        return None
    vectors = np.moveaxis(indices, op["index_vector_dim"], 0) if op["index_vector_dim"] < indices.ndim else [indices]
    starts = [np.clip(np.ravel(row).astype(int), 0, x.shape[axis] - 1) for axis, row in zip(axes, vectors, strict=True)]
    slices = np.moveaxis(x, axes, range(len(axes)))[tuple(starts)]
    order = [*(axis for axis in range(len(shape)) if axis not in offset_axes), *offset_axes]
    return make_array(slices.reshape([shape[axis] for axis in order])).transpose(np.argsort(order))


def _evaluate_divide(x: AbstractInteger, y: AbstractInteger) -> AbstractInteger:
    return make_interval(x.low // y.low, max(x.high, 0) // y.low) if (y.constant or 0) > 0 else UNKNOWN


def _evaluate_remainder(x: AbstractInteger, y: AbstractInteger) -> AbstractInteger:
    return make_interval(max(min(x.low, 0), 1 - y.low), y.low - 1) if (y.constant or 0) > 0 else UNKNOWN


def bound_contraction(op: Operation, lhs_magnitude: int, rhs_magnitude: int) -> int:
    """The maximum absolute value of a dot product or convolution, before it wraps to its result type."""
    rhs = op.operands[1]
    size = math.prod(rhs.shape[axis] for axis in op.attributes.get("rhs_contracting_dimensions", range(rhs.rank - 1)))
    lhs_zero, rhs_zero = (abs(op.attributes.get(f"{operand_name}_zero_point", 0)) for operand_name in ("lhs", "rhs"))
    return int(size * (lhs_magnitude + lhs_zero) * (rhs_magnitude + rhs_zero))


def _bound_requantize(op: Operation, magnitude: int, *_: int) -> int:
    shifts = op.operands[2].constant
    return (
        UNKNOWN.high if shifts is None else math.ceil(magnitude * 2.0 ** min(64, int(compact_array(shifts).max()))) + 1
    )


TRANSFER_FUNCTIONS = define_table(
    {
        "reshape": _define_movement(lambda op, x: x.reshape(op.result.shape)),
        "slice": _define_movement(_evaluate_slice),
        "gather": _define_movement(_evaluate_gather),
        "concatenate": _define_movement(lambda op, *parts: np.concatenate(parts, op["dimension"])),
        "broadcast_in_dim": _define_movement(lambda op, x: np.full(op.result.shape, x.item()) if x.size == 1 else None),
        "transpose pad": _define_movement(),
        "convert": lambda op, evaluate: evaluate(op.operands[0]),
        "add": define_elementwise(operator.add),
        "subtract": define_elementwise(operator.sub),
        "multiply": define_elementwise(operator.mul),
        "negate": define_elementwise(operator.neg),
        "divide": define_elementwise(_evaluate_divide),
        "remainder": define_elementwise(_evaluate_remainder),
        "maximum": define_elementwise(functools.partial(apply_monotone, max)),
        "minimum": define_elementwise(functools.partial(apply_monotone, min)),
        "select": define_elementwise(lambda condition, on_true, on_false: join_intervals(on_true, on_false)),
        "shift_left": _define_magnitude_bound(lambda op, x, amount: x << min(amount, 64)),
        "shift_right_arithmetic": _define_magnitude_bound(lambda op, x, amount: x),
        "dot_general convolution": _define_magnitude_bound(bound_contraction),
    },
    "stablehlo.",
) | define_table(
    {
        "quantized_dot quantized_convolution sparse_convolution": _define_magnitude_bound(bound_contraction),
        "multiply_high": _define_magnitude_bound(lambda op, x, y: (x * y >> 32) + 1),
        "requantize": _define_magnitude_bound(_bound_requantize),
    },
    "tk.",
)


def is_index_tensor(value: Value) -> bool:
    return is_index_type(value.scalar) and value.size <= MAX_ELEMENT_COUNT


def analyze_elements(value: Value) -> list[AbstractInteger]:
    """The elements of a small integer tensor in row-major order."""
    if not value.scalar.is_integer or value.size > MAX_ELEMENT_COUNT:
        raise RequirementError(f"expected at most {MAX_ELEMENT_COUNT} integers, got {value.type}")
    return list(make_array(interpret_value(value, TRANSFER_FUNCTIONS, MAX_ELEMENT_COUNT)).flat)


def analyze_scalar(value: Value) -> AbstractInteger:
    return analyze_elements(value)[0]


def bound_magnitude(value: Value) -> int:
    """An upper bound on the absolute values of the elements of an integer tensor of any size."""
    return summarize_tensor(interpret_value(value, TRANSFER_FUNCTIONS, 0)).magnitude

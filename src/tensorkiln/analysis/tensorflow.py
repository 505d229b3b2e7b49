"""Shape values in `tf` and `tfl`: what is known of shape arithmetic while some dimensions are dynamic."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensorkiln.analysis.domain import UNKNOWN, AbstractInteger, apply_monotone, join_intervals, make_constant
from tensorkiln.analysis.interpreter import (
    AbstractTensor,
    Evaluate,
    TransferFunction,
    define_array_function,
    define_elementwise,
    define_table,
    interpret_value,
    make_array,
)
from tensorkiln.analysis.strided_slice import decode_slices, read_masks
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import Array, PartialShape, Scalar

MAX_ELEMENT_COUNT = 128
ONE: Any = make_constant(1)  # NumPy's stubs take only numbers as `initial`


def _make_vector(numbers: Iterable[int | None]) -> Array:
    return make_array([UNKNOWN if number is None else make_constant(number) for number in numbers])


def _define_shape_reader(function: Callable[[Array], Any]) -> TransferFunction:
    def apply_transfer(op: Operation, evaluate: Evaluate) -> AbstractTensor:
        shape = op.operands[0].partial_shape
        return UNKNOWN if shape is None else make_array(function(_make_vector(shape)))

    return apply_transfer


def _define_division(function: Callable[[int, int], int]) -> TransferFunction:
    return define_elementwise(
        lambda x, y: make_constant(function(x.low, y.low)) if x.constant is not None and y.constant else UNKNOWN
    )


def _evaluate_cast(op: Operation, evaluate: Evaluate) -> AbstractTensor:
    """A symbol plus an offset is valid modulo the width of its type, so a widening cast keeps only the interval."""
    if (
        isinstance(x := evaluate(op.operands[0]), AbstractInteger)
        or op.result.scalar.bits <= op.operands[0].scalar.bits
    ):
        return x
    return make_array([join_intervals(element) for element in x.flat]).reshape(x.shape)


def _evaluate_strided_slice(op: Operation, x: Array, begin: Array, end: Array, strides: Array) -> Any:
    if op.attributes.get("offset"):
        return None
    index: list[int | slice | None] = []
    for axis_slice in decode_slices(x.ndim, [*begin.flat], [*end.flat], [*strides.flat], read_masks(op)):
        first, last, step = (
            None if bound is None else int(bound) for bound in (axis_slice.begin, axis_slice.end, axis_slice.stride)
        )
        index.append(
            None if axis_slice.axis is None else (first or 0) if axis_slice.is_shrunk else slice(first, last, step)
        )
    return x[*index]


def _evaluate_slice(op: Operation, x: Array, begin: Array, size: Array) -> Any:
    if x.ndim != 1:
        return None
    start, count = int(begin.item()), int(size.item())
    stop = len(x) if count == -1 else start + count
    return x[start:stop] if 0 <= start <= stop <= len(x) else None


def _evaluate_gather(op: Operation, x: Array, indices: Array, *_: Array) -> Any:
    return x[indices.astype(int)] if x.ndim == 1 and np.all(indices.astype(int) >= 0) else None


def _reduce_product(op: Operation, x: Array, axes: Array) -> Any:
    return x.prod(tuple(map(int, axes.flat)), keepdims=op["keep_dims"], initial=ONE)


def _broadcast_dimensions(first: AbstractInteger, second: AbstractInteger) -> AbstractInteger:
    if len({first.constant, second.constant} - {None, 1}) > 1:
        raise ValueError(f"the dimensions {first.constant} and {second.constant} do not broadcast")
    if first.constant == 1 or second.constant not in (None, 1):
        return second
    return first if first.constant is not None or second.constant == 1 else UNKNOWN


def _broadcast_shapes(op: Operation, *shapes: Array) -> Any:
    if any(shape.ndim != 1 for shape in shapes):
        return None
    rank = max(map(len, shapes))
    return list(map(_broadcast_dimensions, *([ONE] * (rank - len(shape)) + list(shape) for shape in shapes)))


def _expand_range(op: Operation, *operands: Array) -> Any:
    numbers = range(*(int(operand.item()) for operand in operands))
    return _make_vector(numbers) if len(numbers) <= MAX_ELEMENT_COUNT else None


_ARRAY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tf.Identity": lambda op, x: x,
    "tf.Pack tfl.pack": lambda op, *parts: np.stack(parts, op["axis"]),
    "tf.Unpack tfl.unpack": lambda op, x: tuple(np.moveaxis(x, op["axis"], 0)),
    "tf.ConcatV2": lambda op, *parts: np.concatenate(parts[:-1], int(parts[-1].item())),
    "tfl.concatenation": lambda op, *parts: np.concatenate(parts, op["axis"]),
    "tf.Split tfl.split": lambda op, axis, x: tuple(np.split(x, len(op.results), int(axis.item()))),
    "tf.Reshape tfl.reshape": lambda op, x, shape: x.reshape(list(map(int, shape.flat))),
    "tf.ExpandDims tfl.expand_dims": lambda op, x, axis: np.expand_dims(x, int(axis.item())),
    "tf.Squeeze tfl.squeeze": lambda op, x: x.squeeze(tuple(op["squeeze_dims"]) or None),
    "tf.StridedSlice tfl.strided_slice": _evaluate_strided_slice,
    "tf.Slice tfl.slice": _evaluate_slice,
    "tf.Gather tf.GatherV2 tfl.gather": _evaluate_gather,
    "tf.Prod tfl.reduce_prod": _reduce_product,
    "tf.BroadcastArgs tfl.broadcast_args": _broadcast_shapes,
    "tf.Range tfl.range": _expand_range,
}
TRANSFER_FUNCTIONS = define_table(
    {
        "tf.Shape tfl.shape": _define_shape_reader(lambda shape: shape),
        "tf.Rank tfl.rank": _define_shape_reader(lambda shape: make_constant(len(shape))),
        "tf.Size": _define_shape_reader(lambda shape: shape.prod(initial=ONE)),
        "tf.Cast tfl.cast": _evaluate_cast,
        "tf.Add tf.AddV2 tfl.add": define_elementwise(operator.add),
        "tf.Sub tfl.sub": define_elementwise(operator.sub),
        "tf.Mul tfl.mul": define_elementwise(operator.mul),
        "tf.Neg tfl.neg": define_elementwise(operator.neg),
        "tf.FloorDiv tfl.floor_div": _define_division(operator.floordiv),
        "tf.FloorMod tfl.floor_mod": _define_division(operator.mod),
        "tf.Maximum tfl.maximum": define_elementwise(functools.partial(apply_monotone, max)),
        "tf.Minimum tfl.minimum": define_elementwise(functools.partial(apply_monotone, min)),
        **{names: define_array_function(function) for names, function in _ARRAY_FUNCTIONS.items()},
    }
)


def analyze_tensor(value: Value) -> Array | None:
    """The abstract elements of a small integer tensor, or None if their count is unknown."""
    if not (isinstance(value.element, Scalar) and value.element.is_integer):
        return None
    result = interpret_value(value, TRANSFER_FUNCTIONS, MAX_ELEMENT_COUNT)
    return None if isinstance(result, AbstractInteger) else result


def infer_constant(value: Value) -> Array | None:
    """The value of a constant, or of shape arithmetic whose elements are all constant."""
    if (array := value.constant) is not None:
        return array
    if (elements := analyze_tensor(value)) is None or any(element.source for element in elements.flat):
        return None
    return np.array(list(map(int, elements.flat)), value.scalar.dtype).reshape(elements.shape)


def infer_partial_constant(value: Value) -> PartialShape | None:
    """The elements in row-major order, with None for each that is not constant."""
    return None if (elements := analyze_tensor(value)) is None else tuple(x.constant for x in elements.flat)


def infer_difference(value: Value, base: Value) -> PartialShape | None:
    """As `infer_partial_constant`, for `value - base`. Both must have the same element count."""
    first, second = analyze_tensor(value), analyze_tensor(base)
    if first is None or second is None or first.size != second.size:
        return None
    return tuple((x - y).constant for x, y in zip(first.flat, second.flat, strict=True))

"""Helpers for the reshape and transpose rules."""

import numpy as np

from tensorkiln.dialects import tfl
from tensorkiln.ir import Operation, Value, build_value, create_op
from tensorkiln.ir.types import I32, Tensor
from tensorkiln.rewrite.compiler import has_one_use
from tensorkiln.transforms.tfl.conditions import get_constant_ints


def build_index_vector(entries: object) -> Value:
    return tfl.constant(entries, I32)


def build_shape(x: Value) -> Value:
    return build_value("tfl.shape", x, type=Tensor((None if x.partial_shape is None else x.rank,), I32))


def get_permutation(permutation: Value) -> list[int] | None:
    axes = get_constant_ints(permutation)
    return None if axes is None else [axis % len(axes) for axis in axes]


def _get_symbolic_extents(x: Value) -> list[object]:
    """Returns each extent of `x` as an int or, for a dynamic dimension, as its source (value, axis)."""
    source = x
    while (dense := source.get_defining_op("tfl.fully_connected")) and dense["keep_num_dims"]:
        source = dense.operands[0]
    return [(source, axis) if extent is None else extent for axis, extent in enumerate(x.partial_shape or ())]


def _evaluate_shape_vector(shape: Value) -> list[object]:
    """Returns the elements of `shape` in the format of `_get_symbolic_extents`, or `[shape]` if it is opaque."""
    if (numbers := get_constant_ints(shape)) is not None:
        return list(numbers)
    if (op := shape.get_defining_op("tfl.shape")) and op.operands[0].partial_shape is not None:
        return _get_symbolic_extents(op.operands[0])
    if op := shape.get_defining_op("tfl.concatenation"):
        return [entry for part in op.operands for entry in _evaluate_shape_vector(part)]
    if (op := shape.get_defining_op("tfl.gather")) and op.operands[0].get_defining_op("tfl.shape"):
        source, indices = _evaluate_shape_vector(op.operands[0]), get_constant_ints(op.operands[1])
        if indices is not None and all(0 <= index < len(source) for index in indices):
            return [source[index] for index in indices]
    return [shape]


def is_identity_reshape(x: Value, shape: Value) -> bool:
    if x.partial_shape is None:
        return False
    return _evaluate_shape_vector(shape) in (
        _get_symbolic_extents(x),
        [-1 if extent is None else extent for extent in x.partial_shape],
    )


def has_keep_dims_shape(result: Value, x: Value, axes: Value) -> bool:
    """Whether `result` has the shape of `x` reduced along `axes` with keep_dims."""
    if not x.partial_shape or (reduced := get_constant_ints(axes)) is None:
        return False
    expected_shape = tuple(
        1 if {axis, axis - x.rank} & {*reduced} else extent for axis, extent in enumerate(x.partial_shape)
    )
    return expected_shape == result.partial_shape and expected_shape.count(None) < 2


def build_constant_shape(x: Value) -> Value | None:
    """Returns the shape of `x` as a constant, with -1 for one dynamic dimension; None if that is ambiguous."""
    shape = x.partial_shape
    if not shape or shape.count(None) > 1 or 0 in shape:
        return None
    return build_index_vector([-1 if extent is None else extent for extent in shape])


def reshape_like(x: Value, result: Value) -> Value | None:
    shape = build_constant_shape(result)
    return None if shape is None else build_value("tfl.reshape", x, shape, type=result.type)


def is_order_preserving(x: Value, permutation: Value) -> bool:
    """Whether a transpose moves only axes of extent 1."""
    axes, shape = get_permutation(permutation), x.partial_shape
    if axes is None or shape is None or len(axes) != len(shape):
        return False
    non_unit_axes = [axis for axis in axes if shape[axis] != 1]
    return non_unit_axes == sorted(non_unit_axes)


def is_identity(permutation: Value) -> bool:
    axes = get_permutation(permutation)
    return axes is not None and axes == sorted(axes)


def is_matrix_transpose(permutation: Value) -> bool:
    axes = get_permutation(permutation) or []
    return len(axes) > 1 and axes == [*range(len(axes) - 2), len(axes) - 1, len(axes) - 2]


def compose_permutations(first: Value, second: Value) -> Value | None:
    inner, outer = get_permutation(first), get_permutation(second)
    return None if inner is None or outer is None else build_index_vector([inner[axis] for axis in outer])


def sink_transposes(op: Operation) -> Value | None:
    """Sinks a transpose below the elementwise `op`, where it may cancel with its inverse or stop blocking fusion."""
    transposes = [x.op for x in op.operands if x.op is not None and x.op.name == "tfl.transpose"]
    if (
        not transposes
        or not any(has_one_use(transpose.result) for transpose in transposes)
        or op.result.partial_shape is None
    ):
        return None
    axes = get_permutation(transposes[0].operands[1])
    if axes is None or len(axes) != op.result.rank or op.name in ("tfl.quantize", "tfl.dequantize", "tfl.cast"):
        return None
    inverse = [axes.index(axis) for axis in range(len(axes))]
    operands = []
    for x in op.operands:
        if x.op in transposes and x.op and get_permutation(x.op.operands[1]) == axes:
            operands.append(x.op.operands[0])
        elif (array := x.constant) is not None and x.element is x.scalar:
            transposed = array.reshape((1,) * (len(axes) - array.ndim) + array.shape).transpose(inverse)
            operands.append(
                tfl.constant(np.squeeze(transposed) if transposed.size in (1, transposed.shape[-1]) else transposed)
            )
        else:
            return None
    type = Tensor(tuple(op.result.partial_shape[axis] for axis in inverse), op.result.element)
    result = create_op(op.name, operands, [type], dict(op.attributes)).result
    return build_value("tfl.transpose", result, build_index_vector(axes), type=op.result.type)

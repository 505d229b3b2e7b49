"""Maps the parallel axes between an op's operands and results, so that the op can be tiled along them.

Each op assigns a label to every axis of every operand, then of every result. Axes with equal labels have equal extents,
and index i along them depends only on index i. An axis that the op mixes, or moves elements along, is labelled None.
"""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from tensorkiln.dialects.stablehlo.shapes import get_other_axes, get_window_axes
from tensorkiln.ir import Operation, Trait, Value
from tensorkiln.ir.types import Shape

Labels = Sequence[Sequence[Hashable]]
_LABELLERS: dict[str, Callable[[Operation], Labels]] = {}


class BatchAxis(NamedTuple):
    """The batch axis of a tensor: index i along `axis` belongs to row `i // run_length % row_count`."""

    axis: int
    run_length: int = 1


def reshape_batch_axis(rows: BatchAxis, row_count: int, old: Shape, new: Shape) -> BatchAxis | None:
    """Returns the batch axis after a reshape from `old` to `new`, or None if it would span several axes."""
    stride = rows.run_length * math.prod(old[rows.axis + 1 :])  # from one row to the next, in elements
    for axis, extent in enumerate(new):
        inner = math.prod(new[axis + 1 :])
        if stride and inner and not stride % inner and not extent % (stride // inner * row_count):
            return BatchAxis(axis, stride // inner)
    return None


def resize_attributes(op: Operation, old: Shape, new: Shape) -> None:
    """Updates slice attributes after the first operand's shape changes, so that full-extent axes remain so."""
    for name in op.attributes.keys() & ("limit_indices", "slice_sizes"):
        axis_limits = zip(op[name], old, new, strict=True)
        op.attributes[name] = tuple(
            new_extent if limit == old_extent else limit for limit, old_extent, new_extent in axis_limits
        )


def get_axis_labels(op: Operation) -> Labels | None:
    if Trait.ELEMENTWISE in op.definition.traits:
        return _label_in_order(op, ())
    return _LABELLERS[op.name](op) if op.name in _LABELLERS else None


def _register_labeller(*names: str) -> Callable[[Callable[[Operation], Labels]], Callable[[Operation], Labels]]:
    def register_function(labeller: Callable[[Operation], Labels]) -> Callable[[Operation], Labels]:
        _LABELLERS.update(dict.fromkeys((name if "." in name else f"stablehlo.{name}" for name in names), labeller))
        return labeller

    return register_function


def _label_in_order(op: Operation, mixed: Collection[int]) -> Labels:
    return [[None if axis in mixed else axis for axis in range(x.rank)] for x in op.operands + op.results]


def _get_resized_axes(first: Value, second: Value) -> list[int]:
    return [axis for axis, extent in enumerate(first.shape) if extent != second.shape[axis]]


def _get_padded_axes(op: Operation) -> list[int]:
    amounts = zip(op["edge_padding_low"], op["edge_padding_high"], op["interior_padding"], strict=True)
    return [axis for axis, padding in enumerate(amounts) if any(padding)]


def _get_windowed_axes(op: Operation) -> list[int]:
    return [axis for axis, window in enumerate(get_window_axes(op)) if tuple(window)[1:] != (1, 1, 0, 0, 1, 1)]


# The mixed axes, for ops that preserve the axis order.
_MIXED: dict[str, Callable[[Operation], Collection[int]]] = {
    "tk.check": lambda op: (),
    "chlo.top_k": lambda op: [op.operands[0].rank - 1],
    "bitcast_convert": lambda op: [min(op.operands[0].rank, op.result.rank)],
    "concatenate": lambda op: [op["dimension"]],
    "dynamic_slice": lambda op: _get_resized_axes(op.operands[0], op.result),
    "dynamic_update_slice": lambda op: _get_resized_axes(*op.operands[:2]),
    "fft": lambda op: range(op.result.rank - len(op["fft_length"]), op.result.rank),
    "pad": _get_padded_axes,
    "reduce_window": _get_windowed_axes,
    "reverse": lambda op: op["dimensions"],
    "select_and_scatter": _get_windowed_axes,
    "slice": lambda op: _get_resized_axes(op.operands[0], op.result),
    "sort": lambda op: [op["dimension"] % op.operands[0].rank],
}
_register_labeller(*_MIXED)(lambda op: _label_in_order(op, _MIXED[op.name.removeprefix("stablehlo.")](op)))


@_register_labeller("transpose")
def _label_transpose(op: Operation) -> Labels:
    return range(op.result.rank), op["permutation"]


@_register_labeller("broadcast_in_dim")
def _label_broadcast(op: Operation) -> Labels:
    pairs = zip(op.operands[0].shape, op["broadcast_dimensions"], strict=True)
    return [axis if op.result.shape[axis] == extent else None for extent, axis in pairs], range(op.result.rank)


@_register_labeller("reduce")
def _label_reduce(op: Operation) -> Labels:
    retained = get_other_axes(op.operands[0].rank, op["dimensions"])
    return [*_label_in_order(op, op["dimensions"])[: len(op.operands)], *[retained] * len(op.results)]


@_register_labeller("dot_general", "tk.quantized_dot")
def _label_dot(op: Operation) -> Labels:
    operands: list[list[Hashable]] = []
    result: list[Hashable] = [*range(len(op["lhs_batching_dimensions"]))]
    for x, operand_name in zip(op.operands, ("lhs", "rhs"), strict=True):
        batch = op[f"{operand_name}_batching_dimensions"]
        free = {
            axis: (operand_name, axis)
            for axis in get_other_axes(x.rank, batch, op[f"{operand_name}_contracting_dimensions"])
        }
        operands.append([batch.index(axis) if axis in batch else free.get(axis) for axis in range(x.rank)])
        result += free.values()
    return *operands, result


@_register_labeller("convolution", "tk.quantized_convolution", "tk.sparse_convolution")
def _label_convolution(op: Operation) -> Labels:
    batch = "batch" if op["batch_group_count"] == 1 else None
    x, result = (
        [batch if axis == op[layout][0] else None for axis in range(op.result.rank)]
        for layout in ("input_layout", "output_layout")
    )
    return x, [None] * op.result.rank, result


@_register_labeller("gather")
def _label_gather(op: Operation) -> Labels:
    (x, indices), offsets = op.operands, op["offset_dims"]
    index_axes = [axis for axis in range(indices.rank) if axis != op["index_vector_dim"]]
    index_labels = dict(zip(index_axes, get_other_axes(op.result.rank, offsets), strict=True))
    sliced = get_other_axes(x.rank, op["collapsed_slice_dims"], op["operand_batching_dims"])
    operand_labels = {
        axis: result_axis
        for axis, result_axis in zip(sliced, offsets, strict=True)
        if op["slice_sizes"][axis] == x.shape[axis]
    }
    for axis, indices_axis in zip(op["operand_batching_dims"], op["start_indices_batching_dims"], strict=True):
        operand_labels[axis] = index_labels[indices_axis]
    return (
        [*map(operand_labels.get, range(x.rank))],
        [*map(index_labels.get, range(indices.rank))],
        range(op.result.rank),
    )

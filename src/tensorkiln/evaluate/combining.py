"""Reductions, scatters and sorts. Each evaluates its region vectorized over arrays."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.dialects.stablehlo.shapes import get_extents, get_other_axes, get_window_axes
from tensorkiln.evaluate.contraction import iterate_taps
from tensorkiln.evaluate.elementwise import convert_array, to_total_order
from tensorkiln.evaluate.machine import Interpreter, register_evaluator
from tensorkiln.evaluate.movement import compute_window_starts, make_axis_indices
from tensorkiln.ir import Block, Operation
from tensorkiln.ir.types import Array


def _promote_operands(op: Operation, arrays: Sequence[Array]) -> list[Array]:
    """A region may compute in wider types than the operands have."""
    return [convert_array(x, result.scalar) for x, result in zip(arrays, op.results, strict=True)]


def _split_operands(op: Operation, operands: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    return _promote_operands(op, operands[: len(op.results)]), _promote_operands(op, operands[len(op.results) :])


@register_evaluator("reduce", needs_interpreter=True)
def _evaluate_reduce(interpreter: Interpreter, op: Operation, *operands: Array) -> list[Array]:
    """A pairwise tree reduction, which preserves the order of the elements."""
    inputs, initial = _split_operands(op, operands)
    axes, shape = sorted(op["dimensions"]), op.results[0].shape
    count = math.prod(get_extents(inputs[0].shape, axes))
    if not count:
        return [np.broadcast_to(x, shape) for x in initial]
    rows = [x.transpose(*axes, *get_other_axes(x.ndim, axes)).reshape(count, *shape) for x in inputs]
    while (count := len(rows[0])) > 1:
        pairs = interpreter.run_scalar_block(
            op.body, [x[first : count - count % 2 : 2] for first in (0, 1) for x in rows]
        )
        rows = [np.concatenate([pair, x[-1:]]) if count % 2 else pair for pair, x in zip(pairs, rows, strict=True)]
    return interpreter.run_scalar_block(op.body, [*initial, *(x[0, ...] for x in rows)])


@register_evaluator("reduce_window", needs_interpreter=True)
def _evaluate_reduce_window(interpreter: Interpreter, op: Operation, *operands: Array) -> list[Array]:
    inputs, initial = _split_operands(op, operands)
    results = [np.broadcast_to(x, op.results[0].shape) for x in initial]
    for tap_values in zip(
        *(
            iterate_taps(x, get_window_axes(op), padding_value)
            for x, padding_value in zip(inputs, initial, strict=True)
        ),
        strict=True,
    ):
        results = interpreter.run_scalar_block(op.body, [*results, *(elements for _, elements in tap_values)])
    return results


def _apply_updates(
    interpreter: Interpreter, body: Block, inputs: list[Array], flat_indices: Array, updates: list[Array]
) -> list[Array]:
    """Combines `updates` into `inputs` at `flat_indices`, skipping -1. Each round applies one update per index."""
    results = [x.flatten() for x in inputs]
    flat_indices, updates = flat_indices.ravel(), [x.ravel() for x in updates]
    pending = np.flatnonzero(flat_indices >= 0)
    pending = pending[np.argsort(flat_indices[pending], kind="stable")]
    rounds = np.arange(len(pending)) - np.searchsorted(flat_indices[pending], flat_indices[pending])
    for batch in np.split(pending[np.argsort(rounds, kind="stable")], np.cumsum(np.bincount(rounds))[:-1]):
        arguments = [*(x[flat_indices[batch]] for x in results), *(x[batch] for x in updates)]
        for result, combined in zip(results, interpreter.run_scalar_block(body, arguments), strict=True):
            result[flat_indices[batch]] = combined
    return [x.reshape(inputs[0].shape) for x in results]


@register_evaluator("scatter", needs_interpreter=True)
def _evaluate_scatter(interpreter: Interpreter, op: Operation, *operands: Array) -> list[Array]:
    count, window = len(op.results), op["update_window_dims"]
    inputs, indices, updates = (
        _promote_operands(op, operands[:count]),
        operands[count],
        _promote_operands(op, operands[count + 1 :]),
    )
    shape, mapped = inputs[0].shape, op["scatter_dims_to_operand_dims"]
    batching = op["input_batching_dims"], op["scatter_indices_batching_dims"]
    index = compute_window_starts(indices, op["index_vector_dim"], window, len(shape), mapped, batching)
    for axis, window_axis in zip(
        get_other_axes(len(shape), op["inserted_window_dims"], batching[0]), window, strict=True
    ):
        index[axis] = index[axis] + make_axis_indices(updates[0].shape, window_axis)
    flat_indices = np.zeros(updates[0].shape, np.int64)
    for coordinate, extent in zip(index, shape, strict=True):
        flat_indices = np.where(
            (flat_indices >= 0) & (coordinate >= 0) & (coordinate < extent), flat_indices * extent + coordinate, -1
        )
    return _apply_updates(interpreter, op.body, inputs, flat_indices, updates)


@register_evaluator("select_and_scatter", needs_interpreter=True)
def _evaluate_select_and_scatter(
    interpreter: Interpreter, op: Operation, x: Array, source: Array, initial: Array
) -> list[Array]:
    select_body, combine = (region.block for region in op.regions)
    axes, selected_indices, selected_values = (
        get_window_axes(op),
        np.full(source.shape, -1),
        np.zeros(source.shape, x.dtype),
    )
    linear_indices = np.arange(x.size).reshape(x.shape)
    for (_, flat_indices), (_, tap_values) in zip(
        iterate_taps(linear_indices, axes, -1), iterate_taps(x, axes, 0), strict=True
    ):
        replaces = (flat_indices >= 0) & (
            (selected_indices < 0) | ~interpreter.run_scalar_block(select_body, [selected_values, tap_values])[0]
        )
        selected_indices, selected_values = (
            np.where(replaces, flat_indices, selected_indices),
            np.where(replaces, tap_values, selected_values),
        )
    filled = _promote_operands(op, [np.broadcast_to(initial, x.shape)])
    return _apply_updates(interpreter, combine, filled, selected_indices, _promote_operands(op, [source]))


def _generate_bitonic_network(count: int) -> Iterator[tuple[Array, Array]]:
    """Yields each stage's compare-exchange index pairs. The smaller element of a pair is stored at the first index."""
    indices = np.arange(count)
    for level in range((count - 1).bit_length()):
        for mask in ((2 << level) - 1, *(1 << bit for bit in reversed(range(level)))):
            first = indices[(indices < indices ^ mask) & (indices ^ mask < count)]
            yield first, first ^ mask


@register_evaluator("sort", needs_interpreter=True)
def _evaluate_sort(interpreter: Interpreter, op: Operation, *operands: Array) -> list[Array]:
    """Always stable: ties are broken by the original index."""
    rows = [np.moveaxis(x, op["dimension"], -1) for x in operands]
    order = np.broadcast_to(np.arange(rows[0].shape[-1]), rows[0].shape).copy()

    def is_ordered(*pair: Array) -> Array:
        return interpreter.run_scalar_block(
            op.body, [np.take_along_axis(x, indices, -1) for x in rows for indices in pair]
        )[0]

    for first, second in _generate_bitonic_network(rows[0].shape[-1]):
        left, right = order[..., first], order[..., second]
        forward, backward = is_ordered(left, right), is_ordered(right, left)
        swaps = np.where(forward == backward, right < left, backward)
        order[..., first], order[..., second] = np.where(swaps, right, left), np.where(swaps, left, right)
    return [np.moveaxis(np.take_along_axis(x, order, -1), -1, op["dimension"]) for x in rows]


@register_evaluator("chlo.top_k")
def _evaluate_top_k(op: Operation, x: Array) -> list[Array]:
    order = np.argsort(~to_total_order(x), -1, kind="stable")[..., : int(op["k"])]
    return [np.take_along_axis(x, order, -1), order.astype(np.int32)]

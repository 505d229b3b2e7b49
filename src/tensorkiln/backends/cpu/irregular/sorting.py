"""Stable sorting. Positions are sorted in scratch memory, and the operands are then copied in that order.

Only valid positions of the row are stored, even with an inconsistent comparator. With the attribute `tk.leading`,
only that many results of each row are computed and written.
"""

import math
from collections.abc import Callable, Sequence

from tensorkiln.backends.cpu.irregular.loop_nest import StridedLoop, Tensors, emit_parallel_loop_nest
from tensorkiln.backends.cpu.kernel import CpuKernel
from tensorkiln.codegen import elementwise
from tensorkiln.codegen.elementary.floats import is_any_lane_set
from tensorkiln.dialects.kernel import k
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import BOOL, INDEX

# Results per row. Between these limits, insertion sort is faster than merge sort only for a long row.
MIN_INSERTION_LIMIT, MAX_INSERTION_LIMIT = 32, 300
Comparator = Callable[..., Value]  # (left, right, lanes): whether any of `lanes` positions from left precedes right


def emit_sort(kernel: CpuKernel, op: Operation, operands: Sequence[Value], results: Sequence[Value]) -> None:
    shape = op.results[0].shape
    axis = op["dimension"] % len(shape)
    length, inner = shape[axis], math.prod(shape[axis + 1 :])
    result_count = max(1, min(length, op.attributes.get("tk.leading", length)))
    inputs, outputs = Tensors.from_values(operands, op.results), Tensors.from_values(results, op.results)
    kernel.operations = math.prod(shape) * 8 * result_count.bit_length()
    rows = [StridedLoop(math.prod(shape[:axis]), (length * inner,)), StridedLoop(inner, (1,))]
    with emit_parallel_loop_nest(kernel, rows, 1) as (first,):

        def compare_positions(left: Value, right: Value, lanes: int = 1) -> Value:
            pairs = zip(inputs.load(first + left * inner, lanes), inputs.load(first + right * inner), strict=True)
            arguments = [k.splat(operand, lanes) for pair in pairs for operand in pair]
            return is_any_lane_set(elementwise.call_region(kernel, op.body, arguments)[0])

        if result_count <= min(MAX_INSERTION_LIMIT, max(MIN_INSERTION_LIMIT, math.isqrt(2 * length))):
            order = _emit_insertion_sort(
                kernel, length, result_count, compare_positions, inputs.get_lane_count(kernel) if inner == 1 else 1
            )
        else:
            order = _emit_merge_sort(kernel, length, result_count, compare_positions)
        with k.loop(result_count) as rank:
            outputs.store(first + rank * inner, inputs.load(first + _load_position(order, rank) * inner))


def _load_position(order: Value, rank: k.Index) -> Value:
    return k.load(order + rank * INDEX.size, INDEX)


def _store_position(order: Value, rank: k.Index, position: Value) -> None:
    k.store(order + rank * INDEX.size, position)


def _emit_insertion_sort(
    kernel: CpuKernel, length: int, result_count: int, compare_positions: Comparator, lanes: int
) -> Value:
    """Keeps the top `result_count` positions sorted. Most vectors of a long row are compared only with the last."""
    order = kernel.allocate_scratch((result_count + 1) * INDEX.size)
    _store_position(order, 0, k.constant(0))

    def insert_range(start: k.Index, stop: k.Index) -> None:
        with k.loop(stop, start=start) as position:
            rank = [k.minimum(k.index(position), result_count)]
            with k.emit_do_while(rank) as continue_if:
                previous = _load_position(order, rank[0] - 1)
                carry = [rank[0], k.constant(False, BOOL)]
                with k.emit_if(compare_positions(position, previous), carry):
                    _store_position(order, rank[0], previous)
                    carry[:] = rank[0] - 1, rank[0] > 1
                rank[0] = carry[0]
                continue_if(carry[1])
            _store_position(order, rank[0], position)

    first_vector = result_count + (length - result_count) % lanes
    insert_range(1, first_vector)
    if first_vector < length:
        with (
            k.loop(length, start=first_vector, step=lanes) as start,
            k.emit_if(compare_positions(start, _load_position(order, result_count - 1), lanes)),
        ):
            insert_range(start, start + lanes)
    return order


def _emit_merge_sort(kernel: CpuKernel, length: int, result_count: int, compare_positions: Comparator) -> Value:
    """Merges runs of doubling width from one buffer into the other, without a branch on the comparisons."""
    carry = [kernel.allocate_scratch(length * INDEX.size), kernel.allocate_scratch(length * INDEX.size), k.constant(1)]
    with k.loop(length) as position:
        _store_position(carry[0], position, position)
    with k.emit_do_while(carry) as continue_if:
        source, target, width = carry
        with k.loop(length, step=2 * width) as start:
            middle, end = k.minimum(start + width, length), k.minimum(start + 2 * width, length)
            heads = [start, middle]
            with k.loop(k.minimum(end, start + result_count), start=start, carry=heads) as rank:
                has_left, has_right = heads[0] < middle, heads[1] < end
                left = _load_position(source, k.select(has_left, heads[0], start))
                right = _load_position(source, k.select(has_right, heads[1], start))
                selects_right = ~has_left | (has_right & compare_positions(right, left))
                _store_position(target, rank, k.select(selects_right, right, left))
                heads[:] = heads[0] + k.index(~selects_right), heads[1] + k.index(selects_right)
        carry[:] = target, source, 2 * width
        continue_if(2 * width < length)
    return carry[0]

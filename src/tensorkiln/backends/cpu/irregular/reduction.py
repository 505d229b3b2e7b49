"""Reductions by any region, such as argmax. Elements are regrouped but never reordered, so it need not commute."""

from collections.abc import Sequence

from tensorkiln.backends.cpu.irregular.loop_nest import (
    StridedLoop,
    Tensors,
    emit_loop_nest,
    emit_parallel_loop_nest,
    emit_vector_loop,
    get_dense_strides,
    merge_loops,
)
from tensorkiln.backends.cpu.kernel import CpuKernel
from tensorkiln.codegen import elementwise
from tensorkiln.dialects.kernel import k
from tensorkiln.dialects.stablehlo.shapes import get_other_axes
from tensorkiln.ir import Operation, Value

VECTORS_PER_TREE = 8


class Reduction:
    """The tensors and the region of a `reduce` or a `reduce_window`."""

    def __init__(self, kernel: CpuKernel, op: Operation, operands: Sequence[Value], results: Sequence[Value]) -> None:
        self.kernel, self.region = kernel, op.body
        self.inputs = Tensors.from_values(operands[: len(results)], op.results)
        self.results = Tensors.from_values(results, op.results)
        self.initial = Tensors.from_values(operands[len(results) :], op.results).load(0)
        self.lanes = self.inputs.get_lane_count(kernel)

    def create_accumulators(self, lanes: int) -> list[Value]:
        return [k.splat(value, lanes) for value in self.initial]

    def emit_combiner(self, earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        return elementwise.call_region(self.kernel, self.region, [*earlier, *later])

    def reduce_contiguous(self, offset: Value, length: int, lanes: int) -> list[Value]:
        """Reduces `length` contiguous elements, a power of two, pairwise to one vector of `lanes`."""
        if length == lanes:
            return self.inputs.load(offset, lanes)
        if lanes < self.lanes:
            rows = self.reduce_contiguous(offset, length, 2 * lanes)
        else:
            halves = (self.reduce_contiguous(offset + start, length // 2, lanes) for start in (0, length // 2))
            rows = [k.concatenate(pair) for pair in zip(*halves, strict=True)]
        return self.emit_combiner(*([k.shuffle(row, range(first, 2 * lanes, 2)) for row in rows] for first in (0, 1)))


def emit_reduce(kernel: CpuKernel, op: Operation, operands: Sequence[Value], results: Sequence[Value]) -> None:
    x, reduction = op.operands[0], Reduction(kernel, op, operands, results)
    strides, result_strides = (
        get_dense_strides(x.shape),
        zip(get_other_axes(x.rank, op["dimensions"]), get_dense_strides(op.results[0].shape), strict=True),
    )
    retained = merge_loops(StridedLoop(x.shape[axis], (strides[axis], stride)) for axis, stride in result_strides)
    reduced = merge_loops(StridedLoop(x.shape[axis], (strides[axis],)) for axis in sorted(op["dimensions"]))
    row = retained.pop().extent if retained and retained[-1].strides == (1, 1) else 1
    run_length = reduced.pop().extent if row == 1 and reduced and reduced[-1].strides == (1,) else 1
    kernel.operations = x.size * len(list(op.body))
    with emit_parallel_loop_nest(kernel, retained, 2) as (first, write_offset):
        for lane_offset, lanes, count in emit_vector_loop(row, reduction.lanes):
            accumulators = reduction.create_accumulators(lanes)
            with emit_loop_nest(reduced, [first + lane_offset], accumulators) as (read_offset,):
                if run_length == 1:
                    accumulators[:] = reduction.emit_combiner(
                        accumulators, reduction.inputs.load(read_offset, lanes, count)
                    )
                else:
                    _accumulate_contiguous(reduction, read_offset, run_length, accumulators)
            reduction.results.store(write_offset + lane_offset, accumulators, count)


def _accumulate_contiguous(reduction: Reduction, first: Value, run_length: int, accumulators: list[Value]) -> None:
    start, largest = 0, min(VECTORS_PER_TREE * reduction.lanes, 1 << run_length.bit_length() >> 1)
    for length in (largest, reduction.lanes, 1):
        if run_length - start >= length > 0:
            with k.loop(run_length - run_length % length, start=start, step=length, carry=accumulators) as position:
                accumulators[:] = reduction.emit_combiner(
                    accumulators, reduction.reduce_contiguous(first + position, length, 1)
                )
            start = run_length - run_length % length

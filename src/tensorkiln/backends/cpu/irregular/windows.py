"""General windows with any region: `reduce_window`, its cumulative case, and `select_and_scatter`."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from tensorkiln.backends.cpu.irregular.loop_nest import (
    StridedLoop,
    Tensors,
    emit_loop_nest,
    emit_parallel_loop_nest,
    emit_vector_loop,
    get_dense_strides,
)
from tensorkiln.backends.cpu.irregular.reduction import Reduction
from tensorkiln.backends.cpu.kernel import CpuKernel
from tensorkiln.codegen import elementwise
from tensorkiln.dialects.kernel import k
from tensorkiln.dialects.stablehlo.shapes import WindowAxis, dilate_extent, get_window_axes
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import BOOL


def _is_identity_axis(axis: WindowAxis) -> bool:
    return axis == WindowAxis(axis.extent, 1)


def _create_position_loops(axes: Sequence[WindowAxis], row: int = 1) -> list[StridedLoop]:
    """Returns loops over all windows. Their offsets are the window's result, then its start on each axis."""
    strides = get_dense_strides([axis.output_size for axis in axes])
    return [
        StridedLoop(
            axis.output_size, (strides[index] * row, *(axis.stride * (other == index) for other in range(len(axes))))
        )
        for index, axis in enumerate(axes)
    ]


@contextlib.contextmanager
def _emit_window_loops(
    axes: Sequence[WindowAxis], starts: Sequence[Value], carry: list[Value]
) -> Iterator[tuple[Value, Value]]:
    """Emits loops over one window. Yields an input offset, and whether it is an element rather than padding."""
    offset, is_element = k.constant(0), k.constant(True, BOOL)
    with contextlib.ExitStack() as nest:
        for axis, start in zip(axes, starts, strict=True):
            position = start + nest.enter_context(k.loop(axis.size, carry=carry)) * axis.dilation - axis.low
            if axis.low > 0 or axis.high > 0:
                is_element &= (position >= 0) & (position < dilate_extent(axis.extent, axis.base_dilation))
            if axis.base_dilation > 1:
                is_element &= (position % axis.base_dilation).equals(0)
            offset = offset * axis.extent + position / axis.base_dilation
        yield offset, is_element


def emit_reduce_window(kernel: CpuKernel, op: Operation, operands: Sequence[Value], results: Sequence[Value]) -> None:
    axes, row, reduction = get_window_axes(op), 1, Reduction(kernel, op, operands, results)
    while axes and _is_identity_axis(axes[-1]):
        row *= axes.pop().extent
    if axes and all(map(_is_identity_axis, axes[:-1])):
        extent = axes[-1].extent
        if axes[-1] in (WindowAxis(extent, extent, low=extent - 1), WindowAxis(extent, extent, high=extent - 1)):
            _emit_scan(reduction, math.prod(axis.extent for axis in axes[:-1]), extent, row, axes[-1].high > 0)
            return
    kernel.operations = op.results[0].size * math.prod(axis.size for axis in axes) * len(list(op.body))
    with emit_parallel_loop_nest(kernel, _create_position_loops(axes, row), 1 + len(axes)) as (write_offset, *starts):
        for lane_offset, lanes, count in emit_vector_loop(row, reduction.lanes):
            accumulators = reduction.create_accumulators(lanes)
            with _emit_window_loops(axes, starts, accumulators) as (offset, is_element):
                elements = reduction.create_accumulators(lanes)
                with k.emit_if(is_element, elements):
                    elements[:] = reduction.inputs.load(offset * row + lane_offset, lanes, count)
                accumulators[:] = reduction.emit_combiner(accumulators, elements)
            reduction.results.store(write_offset + lane_offset, accumulators, count)


def _emit_scan(reduction: Reduction, outer: int, extent: int, row: int, is_backward: bool) -> None:
    """Each window extends the previous one by one element, so a cumulative sum takes linear time."""
    reduction.kernel.operations = outer * extent * row
    with reduction.kernel.emit_task_loop(outer) as task:
        for lane_offset, lanes, count in emit_vector_loop(row, reduction.lanes):
            accumulators = reduction.create_accumulators(lanes)
            with k.loop(extent, carry=accumulators) as step:
                offset = (task * extent + (extent - 1 - step if is_backward else step)) * row + lane_offset
                elements = reduction.inputs.load(offset, lanes, count)
                accumulators[:] = (
                    reduction.emit_combiner(elements, accumulators)
                    if is_backward
                    else reduction.emit_combiner(accumulators, elements)
                )
                reduction.results.store(offset, accumulators, count)


def emit_select_and_scatter(
    kernel: CpuKernel, op: Operation, operands: Sequence[Value], results: Sequence[Value]
) -> None:
    """Emits a single task, since windows may overlap. A window that contains only padding scatters nothing."""
    x, source, initial = (
        Tensors.from_values([pointer], [value]) for pointer, value in zip(operands, op.operands, strict=True)
    )
    axes, result, (select, combine) = get_window_axes(op), Tensors.from_values(results, op.results), op.regions
    for lane_offset, lanes, count in emit_vector_loop(op.result.size, result.get_lane_count(kernel)):
        result.store(lane_offset, [k.splat(initial.load(0)[0], lanes)], count)
    with emit_loop_nest(_create_position_loops(axes), [0] * (1 + len(axes))) as (read_offset, *starts):
        selected = [k.constant(-1)]
        with _emit_window_loops(axes, starts, selected) as (offset, is_element), k.emit_if(is_element, selected):
            candidates = [*x.load(k.maximum(selected[0], 0)), *x.load(offset)]
            (is_retained,) = elementwise.call_region(kernel, select.block, candidates)
            selected[0] = k.select((selected[0] >= 0) & is_retained, selected[0], offset)
        with k.emit_if(selected[0] >= 0):
            arguments = [*result.load(selected[0]), *source.load(read_offset)]
            result.store(selected[0], elementwise.call_region(kernel, combine.block, arguments))

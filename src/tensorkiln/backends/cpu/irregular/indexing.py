"""Gather and scatter. Every index is clamped before it becomes an offset."""

import contextlib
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
from tensorkiln.ir.types import Shape


class _Indices:
    """The index vectors of a gather or a scatter. The `traversed` tensor is the result or the updates."""

    def __init__(self, pointer: Value, indices: Value, vector_axis: int) -> None:
        self.tensor, self.vector_axis, self.strides = (
            Tensors.from_values([pointer], [indices]),
            vector_axis,
            get_dense_strides(indices.shape),
        )

    def create_batch_loops(
        self, operand: Value, traversed: Value, window_axes: Shape, batching: tuple[Shape, Shape]
    ) -> dict[int, StridedLoop]:
        """Returns a loop per batch axis of `traversed`, with strides in the operand, the indices and `traversed`."""
        paired = {
            index_axis: get_dense_strides(operand.shape)[axis] for axis, index_axis in zip(*batching, strict=True)
        }
        index_axes = [axis for axis in range(len(self.strides)) if axis != self.vector_axis]
        return {
            axis: StridedLoop(
                traversed.shape[axis],
                (paired.get(source_axis, 0), self.strides[source_axis], get_dense_strides(traversed.shape)[axis]),
            )
            for axis, source_axis in zip(get_other_axes(traversed.rank, window_axes), index_axes, strict=True)
        }

    def load_clamped_index(self, vector: Value, position: int, low: int, high: int) -> Value:
        (index,) = self.tensor.load(vector + position * (*self.strides, 0)[self.vector_axis])
        index = elementwise.convert(index, index.scalar.arithmetic)
        type_min, type_max = index.scalar.limits
        return k.index(k.clamp(index, max(low, type_min), min(high, type_max)))


def _create_window_loops(operand: Value, traversed: Value, axes: dict[int, int]) -> dict[int, StridedLoop]:
    """`axes` maps each window axis of `traversed` to an axis of `operand`."""
    return {
        axis: StridedLoop(
            traversed.shape[axis],
            (get_dense_strides(operand.shape)[source_axis], 0, get_dense_strides(traversed.shape)[axis]),
        )
        for axis, source_axis in axes.items()
    }


def _split_run(loops: Sequence[StridedLoop]) -> tuple[list[StridedLoop], int]:
    """Returns the outer loops, and the length of the innermost run that is contiguous in both tensors."""
    outer = merge_loops(loops)
    run_length = outer.pop().extent if outer and outer[-1].strides == (1, 0, 1) else 1
    return outer, run_length


def emit_gather(kernel: CpuKernel, op: Operation, operands: Sequence[Value], results: Sequence[Value]) -> None:
    x, result = op.operands[0], op.result
    source, target = Tensors.from_values(operands[:1], [x]), Tensors.from_values(results, [result])
    indices = _Indices(operands[1], op.operands[1], op["index_vector_dim"])
    batching = op["operand_batching_dims"], op["start_indices_batching_dims"]
    if not x.size:
        raise op.make_error(f"cannot gather from an empty operand of shape {x.shape}")
    operand_axes = dict(
        zip(op["offset_dims"], get_other_axes(x.rank, op["collapsed_slice_dims"], batching[0]), strict=True)
    )
    batch = indices.create_batch_loops(x, result, op["offset_dims"], batching)
    loops = [loop for _, loop in sorted((batch | _create_window_loops(x, result, operand_axes)).items())]
    first_inner = max(batch, default=-1) + 1
    inner, run_length = _split_run(loops[first_inner:])
    kernel.operations = result.size
    with emit_parallel_loop_nest(kernel, loops[:first_inner], 3) as (start, vector, first):
        for position, axis in enumerate(op["start_index_map"]):
            last = x.shape[axis] - max(1, op["slice_sizes"][axis])
            start += indices.load_clamped_index(vector, position, 0, last) * get_dense_strides(x.shape)[axis]
        with emit_loop_nest(inner, (start, 0, first)) as (read_offset, _, write_offset):
            for lane_offset, lanes, count in emit_vector_loop(run_length, kernel.target.get_lane_count(x.scalar)):
                target.store(write_offset + lane_offset, source.load(read_offset + lane_offset, lanes, count), count)


def emit_scatter(kernel: CpuKernel, op: Operation, operands: Sequence[Value], results: Sequence[Value]) -> None:
    """Emits a single task, since updates may overlap. The part of a window outside the operand is dropped."""
    x, update, input_count = op.results[0], op.operands[-1], len(op.results)
    if not update.size:
        return
    targets, updates = (
        Tensors.from_values(results, op.results),
        Tensors.from_values(operands[input_count + 1 :], op.results),
    )
    indices = _Indices(operands[input_count], op.operands[input_count], op["index_vector_dim"])
    batching, indexed = (
        (op["input_batching_dims"], op["scatter_indices_batching_dims"]),
        op["scatter_dims_to_operand_dims"],
    )
    operand_axes = dict(
        zip(op["update_window_dims"], get_other_axes(x.rank, op["inserted_window_dims"], batching[0]), strict=True)
    )
    window = {operand_axes[axis]: loop for axis, loop in _create_window_loops(x, update, operand_axes).items()}
    inner, run_length = _split_run([loop for axis, loop in window.items() if axis not in indexed])
    batch = indices.create_batch_loops(x, update, op["update_window_dims"], batching)
    with emit_loop_nest(batch.values(), (0, 0, 0)) as (base_offset, vector, first), contextlib.ExitStack() as nest:
        for position, axis in enumerate(indexed):
            size, (_, _, stride) = window.get(axis, StridedLoop(1, (0, 0, 0)))
            start = indices.load_clamped_index(vector, position, -size, x.shape[axis])
            window_index = nest.enter_context(
                k.loop(k.minimum(x.shape[axis] - start, size), start=k.maximum(-start, 0))
            )
            base_offset, first = (
                base_offset + (start + window_index) * get_dense_strides(x.shape)[axis],
                first + window_index * stride,
            )
        with emit_loop_nest(inner, (base_offset, 0, first)) as (write_offset, _, read_offset):
            for lane_offset, lanes, count in emit_vector_loop(run_length, targets.get_lane_count(kernel)):
                arguments = [
                    *targets.load(write_offset + lane_offset, lanes, count),
                    *updates.load(read_offset + lane_offset, lanes, count),
                ]
                targets.store(write_offset + lane_offset, elementwise.call_region(kernel, op.body, arguments), count)

"""`dispatch.tiles`: several dispatches as one kernel. Each task runs all of them on one spatial tile, in its
thread's scratch memory."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from tensorkiln.backends.cpu.kernel import CpuKernel
from tensorkiln.backends.cpu.tile import delinearize_index
from tensorkiln.codegen import elementwise
from tensorkiln.codegen.kernel import apply_start_indices
from tensorkiln.codegen.memory import Buffer, View, get_steps
from tensorkiln.codegen.program import KERNEL_PARAMETERS
from tensorkiln.dialects.kernel import k
from tensorkiln.ir import Block, Operation, Value, insert_op
from tensorkiln.ir.types import I32


class _InlinedKernel(CpuKernel):
    """The code of one nested dispatch, within a task of the outer kernel."""

    has_tasks = False

    def __init__(self, outer: CpuKernel, temporaries: Mapping[Buffer, Value]) -> None:
        super().__init__(Block(KERNEL_PARAMETERS), outer.target)
        self._outer, self._temporaries = outer, temporaries

    def emit_address(self, view: View) -> Value:
        if view.buffer in self._temporaries:
            first = self._temporaries[view.buffer] + view.layout.offset * view.element.size
        else:
            first = self._outer.get_pointer(replace(view, starts=()))
        return apply_start_indices(first, view, self.emit_address)

    def allocate_scratch(self, size: int) -> Value:
        return self._outer.allocate_scratch(size)

    @contextlib.contextmanager
    def emit_inline(self) -> Iterator[None]:
        with k.enter_block(self.body):
            yield
        self.insert_prologue()
        for op in self.body:
            insert_op(op)


def emit_spatial_tiles(kernel: CpuKernel, op: Operation, emit_dispatch: Callable[[CpuKernel, Operation], None]) -> None:
    scratch, tile_count, cycles = kernel.allocate_scratch(op["scratch_bytes"]), math.prod(op["counts"]), 0.0
    buffers = [Buffer(nested) for nested in op.body if nested.name in ("dispatch.tile_index", "dispatch.alloc")]
    temporaries = {buffer: scratch + buffer.op["offset"] for buffer in buffers}
    with kernel.emit_task_loop(tile_count) as task:
        indices = delinearize_index(task, op["counts"])
        for buffer, pointer in temporaries.items():
            if buffer.kind == "tile_index":
                elementwise.store(pointer, k.convert(indices[buffer.op["axis"]], I32))
        for step in get_steps(op.body):
            with (inlined := _InlinedKernel(kernel, temporaries)).emit_inline():
                emit_dispatch(inlined, step)
            kernel.sampled |= inlined.sampled
            kernel.multiplies += tile_count * inlined.multiplies
            kernel.operations += tile_count * inlined.operations
            cycles += tile_count * inlined.multiplies / inlined.multiplies_per_cycle
    kernel.multiplies_per_cycle = round(kernel.multiplies / cycles) if cycles else 1

"""A kernel under construction: its arguments, its tasks and its cost."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from tensorkiln.codegen.layout import Layout
from tensorkiln.codegen.memory import Buffer, View, get_views
from tensorkiln.codegen.target import Target
from tensorkiln.dialects.kernel import POINTER, k
from tensorkiln.ir import Block, Operation, Value
from tensorkiln.ir.types import I64, U64, Array


def apply_start_indices(pointer: Value, view: View, emit_address: Callable[[View], Value]) -> Value:
    for index, limit, stride in view.starts:
        start = k.convert(k.load(emit_address(index), index.element), U64 if index.element.kind == "u" else I64)
        pointer += k.index(k.clamp(start, 0, limit)) * (stride * view.element.size)
    return pointer


class Kernel:
    has_tasks = True

    def __init__(self, body: Block, target: Target) -> None:
        self.body, self.target = body, target
        self._table, self.first, self.last, self._scratch = body.arguments
        self._prologue = Block()
        self._tables: dict[object, Value] = {}
        self.arguments: dict[View, Value] = {}
        self.sampled: set[Buffer] = set()  # accessed so sparsely that their size is excluded from the cost
        self.task_count = 1
        self.is_parallel = False  # whether its tasks run on several threads
        self.scratch_bytes = 0
        self.multiplies = 0
        self.multiplies_per_cycle = 1
        self.operations = 0  # other arithmetic, in elements; an input to the parallelization decision

    def get_pointer(self, view: View) -> Value:
        """Returns a pointer to the first element of `view`. Callers add offsets, so that more kernels deduplicate."""
        key = replace(view, layout=Layout(view.layout.offset, ()))
        if key not in self.arguments:
            with k.enter_block(self._prologue):
                self.arguments[key] = self.emit_address(key)
        return self.arguments[key]

    def emit_address(self, view: View) -> Value:
        """Emits the load of the next kernel argument, which corresponds to `view`."""
        return k.load(self._table + len(self.arguments) * self.target.family.pointer_bytes, POINTER)

    def add_constant(self, array: Array) -> Value:
        """Returns a pointer to a dense copy of `array`."""
        return self.get_pointer(View.from_array(array if array.flags.c_contiguous else array.copy()))

    def get_table(self, array: Array) -> Value:
        """Like `add_constant`, but cached by contents, for a small `array` that the kernel uses repeatedly."""
        key = array.dtype, array.tobytes()
        if key not in self._tables:
            view = View.from_array(np.ascontiguousarray(array))
            self._tables[key] = self.get_pointer(view)
            self.sampled.add(view.buffer)
        return self._tables[key]

    def allocate_scratch(self, size: int) -> Value:
        """Returns a pointer to `size` bytes of thread-local scratch memory."""
        self.scratch_bytes += size + -size % 64
        return self._scratch + (self.scratch_bytes - size - -size % 64)

    @contextlib.contextmanager
    def emit_task_loop(self, count: int) -> Iterator[Value]:
        """Emits the kernel's single outermost loop, whose iterations may run on different threads."""
        self.task_count = count
        with k.loop(self.last, start=self.first) if count > 1 and self.has_tasks else k.loop(count) as task:
            yield task

    def count_bytes(self, dispatch: Operation) -> int:
        """Returns its memory traffic: the distinct elements of the operands of `dispatch`, and its constants."""
        views = [view for view_list in get_views(dispatch) for view in view_list]
        constants = {view.buffer for view in self.arguments} - {view.buffer for view in views} - self.sampled
        byte_count = sum(buffer.size for buffer in constants)
        for view in views:
            if view.buffer not in self.sampled:
                element_count = math.prod(axis.extent for axis in view.layout.axes if axis.stride or axis.table)
                byte_count += min(element_count * view.element.size, view.buffer.size)
        return byte_count

    def insert_prologue(self) -> None:
        first = self.body.first
        for op in self._prologue:
            self.body.insert(op, first)

"""Typed access to the buffers and views of the dispatch dialect."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.codegen.layout import Axis, Layout
from tensorkiln.dialects import dispatch
from tensorkiln.ir import Block, Operation, Value, compact_array
from tensorkiln.ir.types import Array, Scalar, get_scalar_type


@dataclass(frozen=True, slots=True)
class Buffer:
    op: Operation

    @staticmethod
    def create(kind: str, **attributes: Any) -> Buffer:
        """Returns a new buffer whose op is in no block yet."""
        return Buffer(Operation(f"dispatch.{kind}", (), (dispatch.BUFFER,), attributes))

    @property
    def kind(self) -> str:
        return self.op.name.removeprefix("dispatch.")

    @property
    def size(self) -> int:
        """In bytes."""
        return dispatch.get_buffer_size(self.op)

    @property
    def array(self) -> Array | None:
        """The contents of a constant."""
        return self.op.attributes.get("value")

    @property
    def is_overread(self) -> bool:
        return bool(self.op.attributes.get("overread"))

    def mark_overread(self) -> None:
        """Only temporaries record it: constants and state are always followed by padding."""
        if self.kind == "alloc":
            self.op.attributes["overread"] = True


class Start(NamedTuple):
    """A run-time start index. It is clamped to `limit`, and moves a view by `stride` elements per step."""

    scalar: View
    limit: int
    stride: int


@dataclass(frozen=True, slots=True)
class View:
    buffer: Buffer
    layout: Layout
    element: Scalar
    starts: tuple[Start, ...] = ()

    @staticmethod
    def create_dense(size: int, element: Scalar, kind: str = "alloc", **attributes: Any) -> View:
        """Returns a view of a new buffer."""
        return View(Buffer.create(kind, bytes=size * element.size, **attributes), Layout.create_dense(size), element)

    @staticmethod
    def from_array(array: Array) -> View:
        stored = compact_array(array)
        strides = np.cumprod((1, *stored.shape[:0:-1]))[::-1].tolist() if array.ndim else []
        dimensions = zip(array.shape, stored.shape, strides, strict=True)
        axes = (Axis(extent, stride * (stored_extent > 1)) for extent, stored_extent, stride in dimensions)
        return View(Buffer.create("constant", value=stored), Layout.from_axes(axes), get_scalar_type(array.dtype))

    @staticmethod
    def from_value(value: Value) -> View:
        """Decodes the result of a `dispatch.view`."""
        op = value.op
        assert op and op.operands[0].op
        starts = zip(op.operands[1:], op["starts"], strict=True)
        return View(
            Buffer(op.operands[0].op),
            Layout(op["offset"], tuple(Axis(*axis) for axis in op["axes"])),
            dispatch.get_view_element(value),
            tuple(Start(View.from_value(scalar), limit, stride) for scalar, (limit, stride) in starts),
        )

    def to_value(self) -> Value:
        """Returns the result of a new `dispatch.view`, which is in no block yet."""
        attributes = {
            "offset": self.layout.offset,
            "axes": tuple(tuple(axis) if axis.table else axis[:2] for axis in self.layout.axes),
            "starts": tuple((start.limit, start.stride) for start in self.starts),
        }
        operands = [self.buffer.op.result, *(start.scalar.to_value() for start in self.starts)]
        specified = {name: value for name, value in attributes.items() if value}
        return Operation("dispatch.view", operands, (dispatch.get_view_type(self.element),), specified).result

    @property
    def covers_buffer(self) -> bool:
        return self.layout.size * self.element.size == self.buffer.size and self.layout.is_dense and not self.starts

    @property
    def buffers(self) -> list[Buffer]:
        """Its own buffer, then those that hold its start indices."""
        return [self.buffer, *(buffer for start in self.starts for buffer in start.scalar.buffers)]


def get_views(op: Operation) -> tuple[list[View], list[View]]:
    """Returns the views that `op` reads and the views that it writes."""
    inputs, outputs = dispatch.split_operands(op)
    return list(map(View.from_value, inputs)), list(map(View.from_value, outputs))


def get_steps(block: Block) -> list[Operation]:
    """Returns the dispatches, checks, loops and branches of `block`."""
    return [op for op in block if not op.results and op.name != "dispatch.condition"]


def get_nested_blocks(step: Operation) -> list[Block]:
    """Returns the blocks of a loop or a branch. A dispatch has none, since it is one launch."""
    return [] if step.name in dispatch.DISPATCHES else [region.block for region in step.regions]


def get_condition(step: Operation) -> View:
    """Returns the scalar that a check, a loop or a branch tests."""
    return View.from_value((step.body.terminator if step.name == "dispatch.while" else step).operands[0])


def iterate_accesses(step: Operation) -> Iterator[tuple[Buffer, bool]]:
    """Yields (buffer, is_write) for each access of `step` and of the steps nested in it."""
    inputs, outputs = get_views(step) if step.name in dispatch.DISPATCHES else ([get_condition(step)], [])
    yield from ((view.buffer, True) for view in outputs)
    inputs += [start.scalar for view in outputs for start in view.starts]
    yield from ((buffer, False) for view in inputs for buffer in view.buffers)
    for block in get_nested_blocks(step):
        for nested_step in get_steps(block):
            yield from iterate_accesses(nested_step)


def get_entries(module: Operation) -> list[Operation]:
    return [op for op in module.body if op.name == "dispatch.entry"]

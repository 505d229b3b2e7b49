"""Run-time lengths: one library serves every length up to a capacity, and is told the true one in an extra input."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorkiln.loader.signature import Shape, TensorInfo

Lengths = tuple[tuple[int, int], ...]  # the position of an input, and one of its axes

SHORTEST = 2  # a single step needs no loop, and its axis broadcasts
DEFAULT_CAPACITY, SMALL_CAPACITY, GROWTH = 256, 16, 4
DEFAULT_INPUT_BYTES = 4 << 20  # of an input; one with larger steps, such as video, starts with room for fewer

OPERATORS: dict[str, Callable[..., int]] = {
    "constant": lambda: 0,
    "copy": operator.pos,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda x, y: int(x / y) if y else -1,
    "remainder": lambda x, y: int(math.fmod(x, y)) if y else x,
    "maximum": max,
    "minimum": min,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "select": lambda holds, x, y: x if holds else y,
    **{name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")},
}


class Plan(NamedTuple):
    lengths: Lengths = ()
    min_capacity: int = DEFAULT_CAPACITY

    def capacities(self, inputs: Sequence[TensorInfo], shapes: Sequence[Shape]) -> list[Shape]:
        """The shapes to compile for. All lengths get one capacity, so that their combinations share a library."""
        sizes = [(shapes[at][axis], math.prod(shapes[at]) * inputs[at].dtype.itemsize) for at, axis in self.lengths]
        longest, step = max([0, *(n for n, _ in sizes)]), max([0, *(size // n for n, size in sizes)])
        capacity, padded_shapes = GROWTH, list(shapes)
        while capacity < longest or (capacity < self.min_capacity and capacity * GROWTH * step <= DEFAULT_INPUT_BYTES):
            capacity *= GROWTH
        for at, axis in self.lengths:
            padded_shapes[at] = (*shapes[at][:axis], capacity, *shapes[at][axis + 1 :])
        return padded_shapes


def choices(inputs: Sequence[TensorInfo | None], shapes: Sequence[Shape]) -> list[Lengths]:
    """The sets of axes that could be lengths: one axis, of all the inputs that do not declare its present extent.

    A time-major model's inputs of a lower rank may start with the time, as masks do, or with the batch, as states do.
    """

    def is_length(info: TensorInfo, shape: Shape, axis: int) -> bool:
        is_open = [(info.shape or ())[each : each + 1] != (extent,) for each, extent in enumerate(shape)]
        is_image = len(shape) == 4 and axis and is_open[1] and is_open[2]  # trying would only slow a detector's compile
        return is_open[axis] and shape[axis] >= SHORTEST and all(shape) and not is_image

    def along(axis: int, rank: int) -> Lengths:
        pairs = enumerate(zip(inputs, shapes, strict=True))
        return tuple(
            (at, axis) for at, (info, shape) in pairs if info and len(shape) >= rank and is_length(info, shape, axis)
        )

    ranks = sorted({len(shape) for shape in shapes if shape})
    found = [along(1, 2), *(along(0, rank) for rank in ranks), along(2, 3), along(3, 4)]
    return [lengths for lengths in dict.fromkeys(found) if lengths]


def infer_output_dimensions(formulas: dict[str, Any], lengths: Sequence[int]) -> dict[int, int]:
    """By position, the outputs that hold an extent which follows from the lengths alone."""
    values = list(lengths)
    for name, offset, operands in formulas["steps"]:
        values.append(OPERATORS[name](*[values[at] for at in operands]) + offset)
    return {position: values[index] for position, index in formulas["places"]}

"""A bounded value is a `tfl.bounded` of a tensor that is as large as it can get, and of how much of the axis is in use.

The rest of the axis may hold anything.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import REQUIRED, Operation, Value, build_value, create_op, make_declarer
from tensorkiln.ir.types import I32, PartialShape, Tensor, Type
from tensorkiln.lowering.tfl_to_stablehlo.common import cast_from_storage, get_storage
from tensorkiln.rewrite import RuleSet

make_declarer("tfl")("bounded", "padded_value used", axis=REQUIRED)

RULES = RuleSet()
MAX_COUNT = 1 << 24


class Bound(NamedTuple):
    padded_value: Value
    axis: int
    used: Value

    @property
    def capacity(self) -> int:
        return self.padded_value.shape[self.axis]

    @property
    def around(self) -> tuple[int, int]:
        """The products of the extents before the axis, and after it."""
        return math.prod(self.padded_value.shape[: self.axis]), math.prod(self.padded_value.shape[self.axis + 1 :])

    def picked(self, rows: Value) -> Value:
        """Numbers outside the axis pick any row."""
        x = get_storage(self.padded_value)
        x = x if self.capacity else hlo.pad(x, [(0, axis == self.axis) for axis in range(x.rank)])
        return cast_from_storage(hlo.take(x, rows, self.axis), self.padded_value.element)

    def padded(self, low: Value, extent: int, filler: Any) -> Value:
        """`low` fillers, the rows in use, and more fillers up to the extent."""
        rows = hlo.iota([extent], 0) - low
        picked = get_storage(self.picked(rows))
        in_use = hlo.broadcast_to((rows >= 0) & (rows < self.used), picked.shape, [self.axis])
        return cast_from_storage(hlo.select(in_use, picked, filler), self.padded_value.element)

    def filled(self, filler: Any) -> Value:
        """The whole tensor, with the part that is not in use replaced."""
        in_use = hlo.iota(self.padded_value.shape, self.axis) < self.used
        return cast_from_storage(hlo.select(in_use, get_storage(self.padded_value), filler), self.padded_value.element)


Bounds = Sequence[Bound | None]  # one for each operand


def alone(bounds: Bounds) -> Bound | None:
    """The first operand's bound, if no other has one."""
    return None if any(bounds[1:]) else bounds[0]


def common_use(op: Operation, bounds: Iterable[Bound | None]) -> Value:
    """The extent that they all must have."""
    first, *rest = dict.fromkeys(bound.used for bound in bounds if bound)
    for used in rest:
        hlo.check(used.equals(first), f"{op.location}: the extents of the operands differ")
    return first


def open_type(shape: PartialShape | None, axis: int, element: Type) -> Tensor:
    return Tensor(shape and tuple(None if index == axis else n for index, n in enumerate(shape)), element)


def bounded(padded_value: Value, axis: int, used: Value) -> Value:
    type = open_type(padded_value.partial_shape, axis, padded_value.scalar)
    return cast_from_storage(
        build_value("tfl.bounded", get_storage(padded_value), hlo.convert(used, I32), type=type, axis=axis),
        padded_value.element,
    )


def bound_of(value: Value) -> Bound | None:
    cast = value.get_defining_op("quant.scast")
    if op := (cast.operands[0] if cast else value).get_defining_op("tfl.bounded"):
        return Bound(cast_from_storage(op.operands[0], value.element), op["axis"], op.operands[1])
    return None


def get_padded_value(value: Value) -> Value:
    return bound.padded_value if (bound := bound_of(value)) else value


def twin(op: Operation, operands: Sequence[Value], **changes: Any) -> Sequence[Value]:
    """The op's results for other operands and attributes. Their shapes are learned when it is lowered."""
    return create_op(op.name, operands, [Tensor(None, x.element) for x in op.results], op.attributes | changes).results


@RULES.on("tfl.bounded")
def _settle(op: Operation) -> Value | None:
    """Learns the shape of a tensor that was lowered after this op was built."""
    (padded_value, used), axis = op.operands, op["axis"]
    if (count := used.constant) is not None:
        return hlo.slice_axis(padded_value, axis, 0, int(count))
    require(not padded_value.get_defining_op("tfl.bounded"), "more than one extent depends on the data")
    return (
        None
        if op.result.type == open_type(padded_value.partial_shape, axis, padded_value.scalar)
        else bounded(padded_value, axis, used)
    )

"""The abstract domain: what is known of one integer at compile time."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import final

from tensorkiln.ir import Value

MAX_SAFE_MAGNITUDE = 1 << 30  # 32-bit index arithmetic below this has not wrapped


@final
@dataclass(slots=True)
class AbstractInteger:
    """An integer in the closed interval [low, high]. If these are equal it is a constant, and `offset` is its value.

    With a `source`, it equals `offset` plus a symbol: the element of `source` at the row-major index `position`.
    Arithmetic here is unbounded; the interpreter applies the limits of each result's type.
    """

    low: int = field(compare=False)
    high: int = field(compare=False)
    offset: int
    source: Value | None = None
    position: int = 0

    @property
    def constant(self) -> int | None:
        return self.low if self.low == self.high else None

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def __int__(self) -> int:
        if self.low != self.high:
            raise ValueError(f"expected a constant, got the interval [{self.low}, {self.high}]")
        return self.low

    def __add__(self, other: AbstractInteger) -> AbstractInteger:
        low, high = self.low + other.low, self.high + other.high
        for symbolic, addend in ((self, other), (other, self)):
            if symbolic.source and addend.constant is not None:
                return AbstractInteger(low, high, symbolic.offset + addend.low, symbolic.source, symbolic.position)
        return make_interval(low, high)

    def __neg__(self) -> AbstractInteger:
        return make_interval(-self.high, -self.low)

    def __sub__(self, other: AbstractInteger) -> AbstractInteger:
        if self.source and self.source is other.source and self.position == other.position:
            return make_constant(self.offset - other.offset)
        return self + -other

    def __mul__(self, other: AbstractInteger) -> AbstractInteger:
        return apply_monotone(operator.mul, self, other)

    def is_at_most(self, other: AbstractInteger) -> bool:
        """Whether `self <= other` for all inputs."""
        return max(self.magnitude, other.magnitude) < MAX_SAFE_MAGNITUDE and (self - other).high <= 0


def make_interval(low: int, high: int) -> AbstractInteger:
    return AbstractInteger(low, high, low)


def make_constant(number: int) -> AbstractInteger:
    return AbstractInteger(number, number, number)


UNKNOWN = make_interval(-(1 << 64), 1 << 64)  # wider than every integer type


def join_intervals(*integers: AbstractInteger) -> AbstractInteger:
    """The smallest interval that contains all `integers`."""
    return make_interval(min((x.low for x in integers), default=0), max((x.high for x in integers), default=0))


def apply_monotone(function: Callable[[int, int], int], x: AbstractInteger, y: AbstractInteger) -> AbstractInteger:
    """The interval of `function(x, y)`, whose extrema must be at endpoints of the intervals `x` and `y`."""
    corners = [function(first, second) for first in (x.low, x.high) for second in (y.low, y.high)]
    return make_interval(min(corners), max(corners))

"""Python operator overloads on values. The dialect registered for a value's type decides which ops they build."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorkiln.ir.types import Type

if TYPE_CHECKING:
    from tensorkiln.ir.core import Value


class Algebra(NamedTuple):
    apply: Callable[..., Value]  # (StableHLO's name for the operator, or a comparison direction, *operands)
    literal: Callable[[Any, Value], Value]  # builds a constant from a number, compatible with the value


ALGEBRAS: dict[type[Type], Algebra] = {}


def _define_binary(name: str, reflected: bool = False) -> Callable[[Arithmetic, Any], Value]:
    def apply_operator(self: Arithmetic, other: Any) -> Value:
        apply = ALGEBRAS[type(self.type)].apply
        return apply(name, other, self) if reflected else apply(name, self, other)

    return apply_operator


class Arithmetic:
    """`/` and `%` truncate integers, `>>` follows the type's sign, and `==` stays identity: use `equals`."""

    __slots__ = ()
    __array_ufunc__ = None  # makes `array + value` call `__radd__`
    type: Type

    __add__, __radd__ = _define_binary("add"), _define_binary("add", True)
    __sub__, __rsub__ = _define_binary("subtract"), _define_binary("subtract", True)
    __mul__, __rmul__ = _define_binary("multiply"), _define_binary("multiply", True)
    __truediv__, __rtruediv__ = _define_binary("divide"), _define_binary("divide", True)
    __mod__, __rmod__ = _define_binary("remainder"), _define_binary("remainder", True)
    __and__, __rand__ = _define_binary("and"), _define_binary("and", True)
    __or__, __ror__ = _define_binary("or"), _define_binary("or", True)
    __xor__, __rxor__ = _define_binary("xor"), _define_binary("xor", True)
    __lshift__, __rlshift__ = _define_binary("shift_left"), _define_binary("shift_left", True)
    __rshift__, __rrshift__ = _define_binary("shift_right"), _define_binary("shift_right", True)
    __lt__, __le__, __gt__, __ge__ = (
        _define_binary("LT"),
        _define_binary("LE"),
        _define_binary("GT"),
        _define_binary("GE"),
    )
    equals, not_equals = _define_binary("EQ"), _define_binary("NE")

    def __neg__(self) -> Value:
        return ALGEBRAS[type(self.type)].apply("negate", self)

    def __invert__(self) -> Value:
        return ALGEBRAS[type(self.type)].apply("not", self)

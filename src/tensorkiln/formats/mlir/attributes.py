"""Attributes that behave as built-in Python values and retain their assembly format."""

from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

from tensorkiln.errors import UnsupportedError
from tensorkiln.ir import Symbol


class FormattedAttribute:
    """`assembly_format` is the attribute's text with `{}` for the value: `{} : i32`, `array<i64: {}>`."""

    assembly_format: str

    def with_format(self, assembly_format: str) -> Self:
        self.assembly_format = assembly_format
        return self


class Integer(FormattedAttribute, int):
    pass


class Float(FormattedAttribute, float):
    pass


class Keyword(FormattedAttribute, str):
    """A case of an enumeration: `#stablehlo<precision HIGH>`."""


class Numbers(FormattedAttribute, tuple[Any, ...]):
    """A dense array: `array<i32: 1, 2>`."""


class Fields(FormattedAttribute, dict[str, Any]):
    """A structure: `#stablehlo.dot<lhs_contracting_dimensions = [1]>`."""


class Extents(tuple[int | None, ...]):
    """A ranked TensorFlow shape. An unranked shape is represented by None."""


class Successors(tuple[int, ...]):
    """The successor blocks of an op, as indices into its region."""


@dataclass(frozen=True, slots=True)
class Unit:
    """A unit attribute: it has no value, only presence."""


@dataclass(frozen=True, slots=True)
class FunctionReference(Symbol):
    """TensorFlow's `#tf_type.func<@name, {attributes}>`."""

    attributes: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True)
class Verbatim:
    """An attribute retained as unparsed text. It may replace an array, so any use raises UnsupportedError."""

    text: str

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(f"the attribute {self.text[:60]} is not supported")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.__array__()


UNIT = Unit()
SUCCESSORS = "tk.successors"  # attribute key of an op's Successors

"""Declarative constraints on operands and attributes, so that rules need not check ranks and kinds themselves.

An operand in an op table is `name:class[dimensions]`, where either constraint may be omitted. The class is a key of
`ELEMENT_CLASSES`. A dimension is a size, `_` for any size, or a name that has one size in all operands of the op.
The name `rank` is the rank of the first operand. A leading `...` matches any number of dimensions.
For example: `boxes:float[n,4] scores[n]`, `matrix[...,m,m]`, `x paddings:int[rank,2]`.
"""

import functools
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.errors import RequirementError
from tensorkiln.ir.types import Quantized, Scalar, Tensor, Type

# The values of `Scalar.kind` in each class. A quantized type counts as a float and as its storage type.
ELEMENT_CLASSES = {
    "bool": "b", "int": "iu", "float": "f", "complex": "c", "real": "iuf", "inexact": "fc", "number": "iufc",
    "ordered": "biuf", "integral": "biu",
}  # fmt: skip
_OPERAND = re.compile(r"(?P<name>\w+[?*]?)(:(?P<element_class>\w+))?(\[(?P<dimensions>.*)\])?")


class OperandConstraint(NamedTuple):
    name: str  # with its suffix ? or *
    element_class: str | None
    dimensions: tuple[str, ...] | None

    def check_type(self, type: Type, named_sizes: dict[str, int]) -> None:
        """Unknown ranks and dynamic dimensions pass. Adds the sizes of named dimensions to `named_sizes`."""
        if not isinstance(type, Tensor):
            return
        name = self.name.rstrip("?*")
        if self.element_class and not _is_in_class(type.element, self.element_class):
            raise RequirementError(f"operand '{name}' must have {self.element_class} elements, got {type}")
        if self.dimensions is None or type.shape is None:
            return
        if not _match_shape(self.dimensions, type.shape, named_sizes):
            sizes = ", ".join(
                f"{dimension}={size}" for dimension, size in named_sizes.items() if dimension in self.dimensions
            )
            expected = f"[{', '.join(self.dimensions)}]{f' with {sizes}' if sizes else ''}"
            raise RequirementError(f"operand '{name}' must have shape {expected}, got {type}")


@functools.cache
def parse_operand(text: str) -> OperandConstraint:
    match = _OPERAND.fullmatch(text)
    assert match and match["element_class"] in (None, *ELEMENT_CLASSES), f"invalid operand declaration {text!r}"
    dimensions = None if match["dimensions"] is None else tuple(filter(None, match["dimensions"].split(",")))
    return OperandConstraint(match["name"], match["element_class"], dimensions)


def check_operand_types(constraints: Sequence[OperandConstraint], types: Sequence[Type]) -> None:
    """A variadic operand matches all the `types` that the other operands do not."""
    surplus = len(types) - len(constraints)
    if variadic := [index for index, constraint in enumerate(constraints) if constraint.name[-1] == "*"]:
        index = variadic[0]
        constraints = [*constraints[:index], *[constraints[index]] * (surplus + 1), *constraints[index + 1 :]]
    first = types[0] if types else None
    named_sizes = {"rank": len(first.shape)} if isinstance(first, Tensor) and first.shape is not None else {}
    for constraint, type in zip(constraints, types, strict=False):
        constraint.check_type(type, named_sizes)


def _is_in_class(element: Type, element_class: str) -> bool:
    kinds = ELEMENT_CLASSES[element_class]
    if isinstance(element, Quantized):
        return "f" in kinds or element.storage.kind in kinds
    return not isinstance(element, Scalar) or element.kind in kinds


def _match_shape(dimensions: tuple[str, ...], shape: Sequence[int | None], named_sizes: dict[str, int]) -> bool:
    if dimensions[:1] == ("...",):
        dimensions = dimensions[1:]
        shape = shape[max(0, len(shape) - len(dimensions)) :]
    if len(shape) != len(dimensions):
        return False
    sizes = dict(named_sizes)
    for dimension, size in zip(dimensions, shape, strict=True):
        if size is None or dimension == "_":
            continue
        if size != (int(dimension) if dimension.isdigit() else sizes.setdefault(dimension, size)):
            return False
    named_sizes.update(sizes)
    return True


class AttributeKind(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def define_kind(description: str, *classes: type) -> AttributeKind:
    return AttributeKind(description, lambda value: isinstance(value, classes))


def define_list_kind(description: str, item: AttributeKind) -> AttributeKind:
    return AttributeKind(description, lambda value: isinstance(value, tuple) and all(map(item.accepts, value)))


BOOLEAN = define_kind("a boolean", numbers.Integral, np.bool_)
INTEGER = AttributeKind("a 64-bit integer", lambda value: BOOLEAN.accepts(value) and -(2**63) <= value < 2**64)
NUMBER = define_kind("a number", numbers.Real)
STRING = define_kind("a string", str)
BYTES = define_kind("a string of bytes", str, bytes)
TYPE = define_kind("a type", Type)
ARRAY = define_kind("a dense array", np.ndarray)
LIST = define_kind("a list", tuple)
INTEGERS = define_list_kind("a list of integers", INTEGER)
NUMBERS = define_list_kind("a list of numbers", NUMBER)
STRINGS = define_list_kind("a list of strings", STRING)
SHAPE = define_list_kind("a shape", AttributeKind("", lambda size: size is None or INTEGER.accepts(size)))
_DEFAULT_KINDS = {bool: BOOLEAN, int: INTEGER, float: NUMBER, str: STRING, bytes: BYTES, tuple: LIST}


def infer_attribute_kind(default: Any) -> AttributeKind | None:
    return _DEFAULT_KINDS.get(type(default))

"""The op table: each op is declared once, and everything else reads the declaration."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tensorkiln.ir.constraints import AttributeKind, OperandConstraint, infer_attribute_kind, parse_operand
from tensorkiln.ir.types import Type

if TYPE_CHECKING:
    from tensorkiln.ir.core import Operation


class Trait(enum.IntFlag):
    NONE = 0
    EFFECT = enum.auto()  # has side effects, so it is never erased or reordered
    COMMUTATIVE = enum.auto()  # the first two operands may be swapped
    ELEMENTWISE = enum.auto()  # each result element depends on the operands' elements at its index alone
    TERMINATOR = enum.auto()
    CONSTANT = enum.auto()  # the result is the `value` attribute
    ISOLATED = enum.auto()  # its regions capture no values
    GRAPH = enum.auto()  # in its regions a value may be used before it is defined
    STALE_SHAPES = enum.auto()  # its operands' declared shapes may be wrong, so only lowering checks them
    KERNEL_REGIONS = enum.auto()  # its regions run inside its kernel, so CSE must not add captures to them


REQUIRED: Any = object()  # the default of an attribute that has none
Inference = Callable[["Operation"], Type | Sequence[Type]]


@dataclass(frozen=True, slots=True)
class OpDef:
    name: str
    operands: tuple[str, ...] = ()  # a name that ends in ? is optional, and one in * is variadic
    infer: Inference | None = None  # the result types; raises RequirementError for invalid operands
    attributes: Mapping[str, Any] = field(default_factory=dict)  # with their defaults
    traits: Trait = Trait.NONE
    regions: int | None = 0  # None: any number
    operand_constraints: tuple[OperandConstraint, ...] = ()  # empty if no operand has any
    attribute_kinds: Mapping[str, AttributeKind] = field(default_factory=dict)

    def accepts_operand_count(self, count: int) -> bool:
        min_count = sum(name[-1] not in "?*" for name in self.operands)
        return min_count <= count and (count <= len(self.operands) or any(name[-1] == "*" for name in self.operands))


OPS: dict[str, OpDef] = {}
UNDECLARED = OpDef("", ("operands*",), traits=Trait.EFFECT, regions=None)  # unknown ops pass through untouched


def make_declarer(dialect: str, kinds: Mapping[str, AttributeKind] | None = None) -> Callable[..., None]:
    """Returns a function that adds one row to the table. Ops that differ only in name may share a row.

    An attribute has the kind of its default, unless a key of `kinds` lists its name.
    """
    kind_by_name = {name: kind for names, kind in (kinds or {}).items() for name in names.split()}

    def declare_ops(
        names: str,
        operands: str = "",
        infer: Inference | None = None,
        traits: Trait = Trait.NONE,
        /,
        regions: int | None = 0,
        **attributes: Any,
    ) -> None:
        constraints = tuple(map(parse_operand, operands.split()))
        operand_names = tuple(constraint.name for constraint in constraints)
        constraints = constraints if ":" in operands or "[" in operands else ()
        attribute_kinds = {
            key: kind
            for key, default in attributes.items()
            if (kind := kind_by_name.get(key) or infer_attribute_kind(default))
        }
        for name in names.split():
            qualified_name = f"{dialect}.{name}"
            OPS[qualified_name] = OpDef(
                qualified_name, operand_names, infer, attributes, traits, regions, constraints, attribute_kinds
            )

    return declare_ops

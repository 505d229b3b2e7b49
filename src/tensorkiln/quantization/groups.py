"""Groups the float values that must share a quantized type, because data movement ops connect them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorkiln.ir import Block, Operation, Value
from tensorkiln.ir.types import F32, Quantized, Scalar
from tensorkiln.quantization import table

Slot = tuple[Operation, int]  # (op, operand index)


class TypeConstraint(NamedTuple):
    """Values that an op defines and operands that it uses, which must all have the same type."""

    values: list[Value]
    slots: list[Slot]


@dataclass(eq=False)
class Group:
    members: list[Value]
    required_type: Quantized | None = None  # required by a kernel, or set by quantization-aware training
    producers: list[Operation] = field(default_factory=list)  # the ops that compute its members' elements
    tables: list[Value] = field(default_factory=list)  # constants that its range must cover


def is_activation(value: Value) -> bool:
    return value.element is F32 and value.constant is None


def get_element_users(value: Value) -> list[Operation]:
    return [user for user in value.users if user.name not in table.SHAPE_ONLY]


class Groups:
    """`groups[value]` is an activation's group. An operand outside its constraint's group is requantized."""

    def __init__(self, module: Operation, storage: Scalar) -> None:
        self.storage = storage
        self.constraints: list[TypeConstraint] = []
        self._groups: dict[Value, Group] = {}
        self._joined: set[Slot] = set()
        for op in _walk_postorder(module.body):
            self._add_op(op)
        for group in self:
            self._adopt_trained_type(group)

    def __getitem__(self, value: Value) -> Group:
        if value not in self._groups:
            self._groups[value] = Group([value])
        return self._groups[value]

    def __iter__(self) -> Iterator[Group]:
        return iter(dict.fromkeys(self._groups.values()))

    def get_numeric_uses(self, group: Group) -> list[Slot]:
        """Returns the numeric uses of `group`'s members, excluding data movement within the group."""
        return [
            (user, position)
            for member in group.members
            for user in get_element_users(member)
            for position, operand in enumerate(user.operands)
            if operand is member and ((user, position) not in self._joined or user.name in table.INTERPOLATING)
        ]

    def _add_op(self, op: Operation) -> None:
        for operand in filter(is_activation, op.operands):
            self[operand]
        if op.name in table.SAME_SCALE[self.storage]:
            for constraint in _get_constraints(op):
                self._add_constraint(constraint)
            return
        for result in filter(is_activation, op.results):
            self[result].producers.append(op)
            self[result].required_type = (
                self._get_compatible_type(op.operands[0])
                if op.name == "tfl.dequantize"
                else table.get_required_result_type(op, self.storage)
            )

    def _get_compatible_type(self, value: Value) -> Quantized | None:
        element = value.element
        is_compatible = isinstance(element, Quantized) and element.storage is self.storage and element.scales.size == 1
        return element if is_compatible and isinstance(element, Quantized) else None

    def _add_constraint(self, constraint: TypeConstraint) -> None:
        self.constraints.append(constraint)
        representative = constraint.values[0]
        for value in constraint.values[1:]:
            self._merge_groups(representative, value)
        operands = [op.operands[position] for op, position in constraint.slots]
        activations = list(filter(is_activation, operands))
        has_single_source = len(operands) == 1 or constraint.slots[0][0].name == "tfl.padv2"
        has_uniform_type = (
            len(activations) == len(operands) and len({self[operand].required_type for operand in activations}) == 1
        )
        for (op, position), operand in zip(constraint.slots, operands, strict=True):
            if not is_activation(operand):
                self[representative].tables += [operand] * (op.name in table.LOOKUPS)
                continue
            can_merge = has_single_source or len(get_element_users(operand)) == 1 or op.name == "tfl.yield"
            if (has_uniform_type if self[operand].required_type else can_merge) or self[operand] is self[
                representative
            ]:
                self._merge_groups(representative, operand)
                self._joined.add((op, position))
            else:
                self[representative].producers += self[operand].producers

    def _merge_groups(self, first: Value, second: Value) -> None:
        small, large = sorted((self[first], self[second]), key=lambda group: len(group.members))
        if small is not large:
            large.members += small.members
            large.producers += small.producers
            large.tables += small.tables
            large.required_type = large.required_type or small.required_type
            self._groups.update(dict.fromkeys(small.members, large))

    def _adopt_trained_type(self, group: Group) -> None:
        users = [user for user, _ in self.get_numeric_uses(group) if user.name not in table.INTERPOLATING]
        if not group.required_type and len(users) == 1 and users[0].name == "tfl.quantize":
            group.required_type = self._get_compatible_type(users[0].result)


def _walk_postorder(block: Block) -> Iterator[Operation]:
    for op in block:
        for region in op.regions:
            yield from _walk_postorder(region.block)
        yield op


def _get_constraints(op: Operation) -> Iterator[TypeConstraint]:
    blocks = [region.block for region in op.regions]
    floats = [position for position, result in enumerate(op.results) if result.element is F32]
    if op.name == "tfl.while":
        for i in floats:
            yield TypeConstraint(
                [op.results[i], *(block.arguments[i] for block in blocks)], [(op, i), (blocks[1].terminator, i)]
            )
    elif op.name == "tfl.if":
        yield from (TypeConstraint([op.results[i]], [(block.terminator, i) for block in blocks]) for i in floats)
    elif floats:
        yield TypeConstraint(
            [op.results[i] for i in floats], [(op, i) for i, x in enumerate(op.operands) if x.element is F32]
        )

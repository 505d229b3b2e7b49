"""Values, operations, blocks and regions.

Attributes are Python values: bool, int, float, str, bytes, tuples and dicts of attributes, types, NumPy
arrays (dense constants, where a stride of 0 stores a splat as one element), NumPy scalars and `Symbol`s.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from tensorkiln.errors import ModelError, RequirementError, UnsupportedError, add_context
from tensorkiln.ir.location import UNKNOWN, Location
from tensorkiln.ir.operators import Arithmetic
from tensorkiln.ir.table import OPS, REQUIRED, UNDECLARED, OpDef, Trait
from tensorkiln.ir.types import Array, Scalar, Shape, Tensor, Type, Vector, get_storage_type


@dataclass(frozen=True, slots=True)
class Symbol:
    """An attribute that refers to a function: `@name`."""

    name: str


class Value(Arithmetic):
    """The result of an op, or (with no `op`) the argument of a block."""

    __slots__ = ("op", "type", "users")

    def __init__(self, type: Type, op: Operation | None = None) -> None:
        self.type = type
        self.op = op
        self.users: dict[Operation, int] = {}  # the use count of each user

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else 'argument'}: {self.type}>"

    @property
    def shape(self) -> Shape:
        """The static shape of a tensor. For one with dynamic dimensions, use `partial_shape`."""
        if not (isinstance(self.type, Tensor) and self.type.is_static):
            raise RequirementError(f"expected a static shape, got {self.type}")
        return cast(Shape, self.type.shape)

    @property
    def partial_shape(self) -> tuple[int | None, ...] | None:
        return self.type.shape if isinstance(self.type, Tensor) else None

    @property
    def rank(self) -> int:
        if (shape := self.partial_shape) is None:
            raise RequirementError(f"expected a ranked tensor, got {self.type}")
        return len(shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def lanes(self) -> int:
        return self.type.lanes if isinstance(self.type, Vector) else 1

    @property
    def element(self) -> Type:
        return self.type.element if isinstance(self.type, Tensor | Vector) else self.type

    @property
    def scalar(self) -> Scalar:
        """The storage type of the elements."""
        if (stored := get_storage_type(self.element)) is None:
            raise RequirementError(f"expected a numeric element type, got {self.type}")
        return stored

    @property
    def constant(self) -> Array | None:
        op = self.op
        return op.attributes["value"] if op is not None and Trait.CONSTANT in op.definition.traits else None

    def get_defining_op(self, *names: str) -> Operation | None:
        """Returns the op that defines this value if its name is in `names`, or None."""
        return self.op if self.op is not None and self.op.name in names else None

    def replace_uses(self, new: Value) -> None:
        for user in list(self.users):
            user.set_operands([new if operand is self else operand for operand in user.operands])


class Operation:
    """`op["name"]` is an attribute, or its default from the op table."""

    __slots__ = ("attributes", "block", "location", "name", "next", "operands", "previous", "regions", "results")

    def __init__(
        self,
        name: str,
        operands: Iterable[Value] = (),
        types: Iterable[Type] = (),
        attributes: dict[str, Any] | None = None,
        regions: Iterable[Region] = (),
        location: Location = UNKNOWN,
    ) -> None:
        self.name = name
        self.operands: tuple[Value, ...] = ()
        self.set_operands(operands)
        self.results = tuple([Value(type, self) for type in types])
        self.attributes = {} if attributes is None else attributes
        self.regions = tuple(regions)
        for region in self.regions:
            region.owner = self
        self.location = location
        self.block: Block | None = None
        self.previous: Operation | None = None
        self.next: Operation | None = None

    def __repr__(self) -> str:
        return f"<{self.name} at {self.location}>"

    def __getitem__(self, attribute: str) -> Any:
        if attribute in self.attributes:
            return self.attributes[attribute]
        if (default := self.definition.attributes.get(attribute, REQUIRED)) is REQUIRED:
            raise self.make_error(f"the attribute {attribute} is missing")
        return default

    @property
    def definition(self) -> OpDef:
        return OPS.get(self.name, UNDECLARED)

    @property
    def dialect(self) -> str:
        return self.name.partition(".")[0]

    @property
    def result(self) -> Value:
        if len(self.results) != 1:
            raise RequirementError(f"expected 1 result of {self.name}, got {len(self.results)}")
        return self.results[0]

    @property
    def body(self) -> Block:
        return self.regions[0].block

    @property
    def parent(self) -> Operation | None:
        return self.block.region.owner if self.block and self.block.region else None

    @property
    def has_effect(self) -> bool:
        if self.definition.traits & (Trait.EFFECT | Trait.TERMINATOR):
            return True
        return bool(self.regions) and any(Trait.EFFECT in inner.definition.traits for inner in self.walk())

    @property
    def is_dead(self) -> bool:
        return not any(result.users for result in self.results) and not self.has_effect

    def make_error(self, message: str) -> ModelError:
        return ModelError(f"{self.name} at {self.location}: {message}")

    def make_unsupported_error(self, feature: str) -> UnsupportedError:
        return UnsupportedError(f"{self.name} at {self.location}: {feature} is not supported")

    @contextlib.contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Converts a RequirementError to a ModelError at this op, and adds this op as context to any other error."""
        try:
            yield
        except RequirementError as error:
            raise self.make_error(str(error)) from error
        except Exception as error:
            add_context(error, f"while processing {self.name} at {self.location}")
            raise

    def set_operands(self, operands: Iterable[Value]) -> None:
        new = tuple(operands)
        for old in self.operands:
            old.users.pop(self, None)
        self.operands = new
        for operand in new:
            operand.users[self] = operand.users.get(self, 0) + 1

    def walk(self) -> Iterator[Operation]:
        """Pre-order traversal of this op and its nested ops. The op being visited may be erased."""
        yield self
        for region in self.regions:
            for block in region.blocks:
                yield from block.walk()

    def get_ancestors(self) -> Iterator[Operation]:
        """Yields the enclosing ops, innermost first."""
        op = self
        while (parent := op.parent) is not None:
            yield (op := parent)

    def get_captures(self) -> list[Value]:
        """Returns the values that the op's regions use but do not define."""
        return _find_captured([block for region in self.regions for block in region.blocks])

    def detach(self) -> Operation:
        if (block := self.block) is not None:
            block.link_ops(self.previous, self.next)
            self.block = self.previous = self.next = None
        return self

    def erase(self) -> None:
        for op in list(self.walk()):
            op.detach().set_operands(())

    def replace(self, values: Sequence[Value]) -> None:
        for result, value in zip(self.results, values, strict=True):
            result.replace_uses(value)
        self.erase()

    def clone(self, mapping: dict[Value, Value]) -> Operation:
        """Returns a detached deep copy with operands remapped by `mapping`, and adds its results to `mapping`."""
        operands = [mapping.get(operand, operand) for operand in self.operands]
        regions = [region.clone(mapping) for region in self.regions]
        types = [result.type for result in self.results]
        copy = Operation(self.name, operands, types, dict(self.attributes), regions, self.location)
        mapping.update(zip(self.results, copy.results, strict=True))
        return copy


class Block:
    """Arguments, and a doubly linked list of ops."""

    __slots__ = ("arguments", "first", "last", "region")

    def __init__(self, types: Iterable[Type] = ()) -> None:
        self.arguments = [Value(type) for type in types]
        self.first: Operation | None = None
        self.last: Operation | None = None
        self.region: Region | None = None

    def __iter__(self) -> Iterator[Operation]:
        """Iterates over a snapshot of the ops, skipping any that are removed before they are reached."""
        ops, op = [], self.first
        while op is not None:
            ops.append(op)
            op = op.next
        return (op for op in ops if op.block is self)

    @property
    def terminator(self) -> Operation:
        if self.last is None:
            raise RequirementError("expected a terminator, got an empty block")
        return self.last

    def walk(self) -> Iterator[Operation]:
        for op in self:
            if op.regions:
                yield from op.walk()
            else:
                yield op

    def get_captures(self) -> list[Value]:
        """Returns the values that the block's ops use but the block does not define."""
        return _find_captured([self])

    def insert(self, op: Operation, before: Operation | None = None) -> Operation:
        op.detach().block = self
        self.link_ops(before.previous if before else self.last, op)
        self.link_ops(op, before)
        return op

    def link_ops(self, predecessor: Operation | None, successor: Operation | None) -> None:
        if predecessor is None:
            self.first = successor
        else:
            predecessor.next = successor
        if successor is None:
            self.last = predecessor
        else:
            successor.previous = predecessor


def _find_captured(blocks: Sequence[Block]) -> list[Value]:
    ops = [op for block in blocks for op in block.walk()]
    nested = [block for op in ops for region in op.regions for block in region.blocks]
    defined = {argument for block in (*blocks, *nested) for argument in block.arguments}
    defined.update(result for op in ops for result in op.results)
    return list(dict.fromkeys(x for op in ops for x in op.operands if x not in defined))


class Region:
    __slots__ = ("blocks", "owner")

    def __init__(self, *blocks: Block) -> None:
        self.blocks = blocks
        self.owner: Operation | None = None
        for block in blocks:
            block.region = self

    @property
    def block(self) -> Block:
        if len(self.blocks) != 1:
            raise RequirementError(f"expected a region with 1 block, got {len(self.blocks)}")
        return self.blocks[0]

    def clone(self, mapping: dict[Value, Value]) -> Region:
        copy = Region(*(Block(argument.type for argument in block.arguments) for block in self.blocks))
        for block, cloned_block in zip(self.blocks, copy.blocks, strict=True):
            mapping.update(zip(block.arguments, cloned_block.arguments, strict=True))
            for op in block:
                cloned_block.insert(op.clone(mapping))
        if self.owner and Trait.GRAPH in self.owner.definition.traits:
            for op in copy.block.walk():
                op.set_operands([mapping.get(operand, operand) for operand in op.operands])
        return copy

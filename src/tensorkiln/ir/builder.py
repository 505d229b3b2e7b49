"""Creating ops at the current insertion point."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from tensorkiln.errors import RequirementError
from tensorkiln.ir.core import Block, Operation, Region, Value
from tensorkiln.ir.location import UNKNOWN, Location
from tensorkiln.ir.types import Type


class InsertionPoint(NamedTuple):
    block: Block
    before: Operation | None
    location: Location


INSERTION_POINT: ContextVar[InsertionPoint] = ContextVar("insertion point")


@contextlib.contextmanager
def insert_into(block: Block, before: Operation | None = None, location: Location | None = None) -> Iterator[None]:
    """Sets the insertion point to the end of `block`, or before the op `before`. `location` is inherited if None."""
    outer = INSERTION_POINT.get(None)
    token = INSERTION_POINT.set(InsertionPoint(block, before, location or (outer.location if outer else UNKNOWN)))
    try:
        yield
    finally:
        INSERTION_POINT.reset(token)


def insert_before(op: Operation) -> contextlib.AbstractContextManager[None]:
    assert op.block is not None
    return insert_into(op.block, op, op.location)


def insert_op(op: Operation) -> Operation:
    point = INSERTION_POINT.get()
    return point.block.insert(op, point.before)


def infer_types(op: Operation) -> Sequence[Type]:
    assert op.definition.infer, f"{op.name} has no shape function, so it needs explicit result types"
    types = op.definition.infer(op)
    return (types,) if isinstance(types, Type) else types


def create_op(
    name: str,
    operands: Iterable[Value] = (),
    types: Iterable[Type] | None = None,
    attributes: dict[str, Any] | None = None,
    regions: Iterable[Region] = (),
) -> Operation:
    """Inserts an op. Without `types`, its row in the op table infers them."""
    op = Operation(name, operands, types or (), attributes, regions, INSERTION_POINT.get().location)
    if types is None:
        op.results = tuple([Value(type, op) for type in infer_types(op)])
    return insert_op(op)


def build_value(name: str, /, *operands: Value, type: Type | None = None, **attributes: Any) -> Value:
    """Inserts a single-result op and returns its result."""
    return create_op(name, operands, None if type is None else (type,), attributes).result


def build_region(types: Iterable[Type], body: Callable[..., Value | Sequence[Value]], terminator: str) -> Region:
    """Builds a single-block region. `body` is called with the block's arguments and returns its results."""
    block = Block(types)
    with insert_into(block):
        results = body(*block.arguments)
        create_op(terminator, (results,) if isinstance(results, Value) else results, ())
    return Region(block)


def inline_block(block: Block, arguments: Sequence[Value]) -> list[Value]:
    """Inserts a copy of the ops of `block`, and returns the operands of its terminator."""
    if len(arguments) != len(block.arguments):
        raise RequirementError(f"a region takes {len(block.arguments)} arguments, got {len(arguments)}")
    mapping = dict(zip(block.arguments, arguments, strict=True))
    for op in block:
        if op is not block.last:
            insert_op(op.clone(mapping))
    return [mapping.get(value, value) for value in block.terminator.operands]

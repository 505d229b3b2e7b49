"""The builder of the kernel dialect. A generator has the structure of the loops that it emits:

    total = [k.constant(0, vector(8, F32))]
    with k.loop(length, step=8, carry=total) as i:
        total[0] += k.load(x + 4 * i, total[0].type)

Python's operators work on scalars, vectors and pointers (with byte offsets). Numbers become constants, and scalars
are splatted. Within a block, pure ops are value-numbered, so each is built only once.
"""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tensorkiln.dialects.kernel import POINTER
from tensorkiln.ir import Block, Operation, Region, Value, create_op, insert_into
from tensorkiln.ir.operators import ALGEBRAS, Algebra
from tensorkiln.ir.types import BOOL, INDEX, Opaque, Scalar, Type, Vector, vector

Operand = Value | int | float | bool
Index = Value | int
_VALUE_CACHE: ContextVar[dict[object, Value] | None] = ContextVar("pure ops of the current block", default=None)
_DIRECTIONS = frozenset(("EQ", "NE", "LT", "LE", "GT", "GE"))
_IDENTITIES = {
    "add": 0,
    "subtract": 0,
    "multiply": 1,
    "divide": 1,
    "shift_left": 0,
    "shift_right": 0,
    "or": 0,
    "xor": 0,
}
_FOLDERS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
}


def build_pure(name: str, type: Type, /, *operands: Value, **attributes: Any) -> Value:
    cache, key = _VALUE_CACHE.get(), (name, type, operands, *attributes.values())
    if cache is None or (value := cache.get(key)) is None:
        value = create_op(f"k.{name}", operands, (type,), attributes).results[0]
        if cache is not None:
            cache[key] = value
    return value


def constant(number: Any, type: Type = INDEX) -> Value:
    """`number` is a scalar to splat or a sequence with one entry per lane. Integers wrap; a pointer must be 0."""
    element = type.element if isinstance(type, Vector) else type
    array = np.asarray(number).astype(element.dtype if isinstance(element, Scalar) else np.int64)
    cache, key = _VALUE_CACHE.get(), (type, array.tobytes())
    if cache is None or (value := cache.get(key)) is None:
        value = create_op("k.constant", (), (type,), {"value": array}).results[0]
        if cache is not None:
            cache[key] = value
    return value


def get_splat_value(x: Operand) -> Any:
    """Returns the number in all lanes of a splat constant, or None. A Python number is returned as is."""
    if not isinstance(x, Value):
        return x
    return x.op["value"].item() if x.op and x.op.name == "k.constant" and not x.op["value"].ndim else None


def index(x: Index) -> Value:
    return convert(x, INDEX) if isinstance(x, Value) else constant(x)


def _unify_operands(operands: Sequence[Operand], lanes: int = 1) -> list[Value]:
    values = [x for x in operands if isinstance(x, Value)]
    lanes = max(lanes, *(x.lanes for x in values))
    type = values[0].type if lanes == 1 else vector(lanes, values[0].scalar)
    unified = [splat(x, lanes) if isinstance(x, Value) else constant(x, type) for x in operands]
    assert all(x.type is type for x in unified), f"the types of {unified} differ"
    return unified


def apply_op(name: str, /, *operands: Operand) -> Value:
    """Builds the op `name`, whose operands and result have one type, or a comparison if `name` is a direction."""
    if name == "not":
        return apply_op("xor", *operands, -1)
    values = _unify_operands(operands)
    if name in _DIRECTIONS:
        return build_pure("compare", vector(values[0].lanes, BOOL), *values, direction=name)
    if name in _IDENTITIES and values[0].scalar.is_integer:
        left, right = map(get_splat_value, values)
        if left is not None and right is not None and name in _FOLDERS and values[0].scalar.bits < 64:
            return constant(_FOLDERS[name](left, right), values[0].type)
        if right == _IDENTITIES[name] or (name == "multiply" and left == 0):
            return values[0]
        if (left == _IDENTITIES[name] and name in ("add", "multiply")) or (name == "multiply" and right == 0):
            return values[1]
    return build_pure(name, values[0].type, *values)


def _apply_to_pointer(name: str, pointer: Value, other: Index) -> Value:
    if name in _DIRECTIONS:
        return apply_op(name, convert(pointer, INDEX), index(other))
    assert name == "add", f"{name} is not supported on pointers"
    return pointer if get_splat_value(other) == 0 else build_pure("offset", POINTER, pointer, index(other))


ALGEBRAS[Scalar] = ALGEBRAS[Vector] = Algebra(apply_op, lambda number, like: constant(number, like.type))
ALGEBRAS[Opaque] = Algebra(_apply_to_pointer, lambda number, like: constant(number))


def maximum(x: Operand, y: Operand) -> Value:
    return apply_op("maximum", x, y)


def minimum(x: Operand, y: Operand) -> Value:
    return apply_op("minimum", x, y)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    """Propagates NaN."""
    return minimum(high, maximum(low, x))


def fma(x: Operand, y: Operand, z: Operand) -> Value:
    return apply_op("fma", x, y, z)


def select(condition: Value, on_true: Operand, on_false: Operand) -> Value:
    choices = _unify_operands((on_true, on_false), condition.lanes)
    return build_pure("select", choices[0].type, condition, *choices)


def convert(x: Value, element: Type) -> Value:
    """Converts between numeric types (to a boolean keeps the lowest bit), or between a pointer and an index."""
    type = vector(x.lanes, element) if isinstance(element, Scalar) else element
    return x if x.type is type else build_pure("convert", type, x)


def bitcast(x: Value, element: Scalar) -> Value:
    """Reinterprets the bytes of `x`, in memory order, as lanes of type `element`."""
    if (
        (number := get_splat_value(x)) is not None
        and x.scalar.is_integer
        and element.is_integer
        and x.scalar.bits == element.bits
    ):
        return constant(number, vector(x.lanes, element))
    return (
        x if x.scalar is element else build_pure("bitcast", vector(x.lanes * x.scalar.bits // element.bits, element), x)
    )


def dot(accumulator: Value, x: Value, y: Value) -> Value:
    return build_pure("dot", accumulator.type, accumulator, x, y)


def intrinsic(name: str, type: Type, *arguments: Value) -> Value:
    return build_pure("intrinsic", type, *arguments, name=name)


# Lanes.


def splat(x: Value, lanes: int) -> Value:
    if x.lanes == lanes:
        return x
    assert x.lanes == 1, f"cannot splat {x} to {lanes} lanes"
    type = vector(lanes, x.scalar)
    return build_pure("splat", type, x) if (number := get_splat_value(x)) is None else constant(number, type)


def extract(x: Value, lane: int) -> Value:
    return x if x.lanes == 1 else build_pure("extract", x.scalar, x, lane=lane)


def from_lanes(scalars: Sequence[Value]) -> Value:
    result = splat(scalars[0], len(scalars))
    for lane, scalar in enumerate(scalars[1:], 1):
        result = build_pure("insert", result.type, result, scalar, lane=lane)
    return result


def shuffle(x: Value, lanes: Iterable[int], y: Value | None = None) -> Value:
    mask = tuple(lanes)
    if mask == tuple(range(x.lanes)):
        return x
    if y is None and (number := get_splat_value(x)) is not None:
        return constant(number, vector(len(mask), x.scalar))
    if y is None and (producer := x.get_defining_op("k.shuffle")):
        source = tuple(producer["lanes"][lane] if lane >= 0 else -1 for lane in mask)
        for start, half in zip((0, producer.operands[0].lanes), producer.operands, strict=True):
            if source == tuple(range(start, start + half.lanes)):
                return half
    if x.lanes == 1 or len(mask) == 1:
        return from_lanes([extract(y if y and lane >= x.lanes else x, lane % x.lanes) for lane in mask])
    return build_pure("shuffle", vector(len(mask), x.scalar), x, y or x, lanes=mask)


def extract_lanes(x: Value, start: int, count: int) -> Value:
    """Returns `count` lanes from lane `start`. Lanes past the end of `x` are undefined."""
    return shuffle(x, (lane if lane < x.lanes else -1 for lane in range(start, start + count)))


def split(x: Value, lanes: int) -> list[Value]:
    return [extract_lanes(x, start, lanes) for start in range(0, x.lanes, lanes)]


def concatenate(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    half = 1 << (len(parts) - 1).bit_length() - 1
    left, right = concatenate(parts[:half]), concatenate(parts[half:])
    width = max(left.lanes, right.lanes)
    lanes = (*range(left.lanes), *range(width, width + right.lanes))
    return shuffle(extract_lanes(left, 0, width), lanes, extract_lanes(right, 0, width))


def interleave(parts: Sequence[Value]) -> Value:
    lanes = parts[0].lanes
    return shuffle(
        concatenate(parts), (part_index * lanes + lane for lane in range(lanes) for part_index in range(len(parts)))
    )


def reduce_lanes(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Horizontal reduction of `x` with `combine`. The lane count must be a power of two."""
    while x.lanes > 1:
        x = combine(*split(x, x.lanes // 2))
    return x


# Memory. A pointer must be aligned to the element type that it accesses.


def address(symbol: str) -> Value:
    return build_pure("address", POINTER, symbol=symbol)


def stack(size: int) -> Value:
    return create_op("k.stack", (), (POINTER,), {"bytes": size}).result


def _get_access_attributes(type: Type, count: int | None, ordering: str | None) -> dict[str, Any]:
    is_partial = count is not None and isinstance(type, Vector) and count < type.lanes
    return {"count": count} if is_partial else {"ordering": ordering} if ordering else {}


def load(pointer: Value, type: Type, count: int | None = None, ordering: str | None = None) -> Value:
    """`ordering` is an LLVM memory ordering, and makes the access atomic."""
    return create_op("k.load", (pointer,), (type,), _get_access_attributes(type, count, ordering)).results[0]


def load_unaligned(pointer: Value, type: Type) -> Value:
    return create_op("k.load", (pointer,), (type,), {"align": 1}).results[0]


def load_constant(pointer: Value, type: Type, count: int | None = None) -> Value:
    """Loads from immutable memory, so duplicate loads are eliminated."""
    return build_pure("load", type, pointer, **_get_access_attributes(type, count, None))


def store(pointer: Value, value: Value, count: int | None = None, ordering: str | None = None) -> None:
    create_op("k.store", (pointer, value), (), _get_access_attributes(value.type, count, ordering))


def gather(pointer: Value, indices: Value, element: Scalar) -> Value:
    if indices.lanes == 1:
        return load(pointer + index(indices) * element.size, element)
    return create_op("k.gather", (pointer, indices), (vector(indices.lanes, element),)).result


def prefetch(pointer: Value) -> None:
    create_op("k.prefetch", (pointer,), ())


def atomic(combiner: str, pointer: Value, value: Value) -> Value:
    return create_op("k.atomic", (pointer, value), None, {"combiner": combiner}).result


def compare_exchange(pointer: Value, expected: Value, value: Value) -> Value:
    return create_op("k.compare_exchange", (pointer, expected, value)).result


# Control flow. A `carry` list is updated in place: to the block's arguments on entry, and to its results on exit.


@contextlib.contextmanager
def enter_block(block: Block) -> Iterator[None]:
    token = _VALUE_CACHE.set({})
    try:
        with insert_into(block):
            yield
    finally:
        _VALUE_CACHE.reset(token)


@contextlib.contextmanager
def function(
    module: Operation | None, name: str, arguments: Iterable[Type], result: Type | None = None, exported: bool = False
) -> Iterator[Operation]:
    """Yields the `k.func`, whose `body.arguments` are the parameters, and adds it to `module` on exit."""
    attributes = {"name": name, "exported": exported} | ({"result": result} if result else {})
    op = Operation("k.func", (), (), attributes, [Region(Block(arguments))])
    with enter_block(op.body):
        yield op
    if module:
        module.body.insert(op)


@contextlib.contextmanager
def loop(stop: Index, *, start: Index = 0, step: Index = 1, carry: list[Value] | None = None) -> Iterator[Value]:
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and 0 < stop - start <= step:
        yield constant(start)
        return
    carry = [] if carry is None else carry
    operands, types = [index(start), index(stop), index(step), *carry], [value.type for value in carry]
    block = Block([INDEX, *types])
    carry[:] = block.arguments[1:]
    with enter_block(block):
        yield block.arguments[0]
        create_op("k.yield", carry, ())
    carry[:] = create_op("k.loop", operands, types, None, [Region(block)]).results


@contextlib.contextmanager
def emit_do_while(carry: list[Value] | None = None) -> Iterator[Callable[[Value], None]]:
    """A do-while loop. Yields a callback, which the body must call last with the loop condition."""
    carry = [] if carry is None else carry
    operands, types = list(carry), [value.type for value in carry]
    block, conditions = Block(types), list[Value]()
    carry[:] = block.arguments
    with enter_block(block):
        yield conditions.append
        create_op("k.yield", [*conditions, *carry], ())
    carry[:] = create_op("k.while", operands, types, None, [Region(block)]).results


@contextlib.contextmanager
def emit_if(condition: Value, carry: list[Value] | None = None, is_rare: bool = False) -> Iterator[None]:
    """With `is_rare`, the body's loops do not compete for registers with the code around it."""
    carry = [] if carry is None else carry
    then_block, else_block = Block(), Block()
    else_block.insert(Operation("k.yield", carry))
    with enter_block(then_block):
        yield
        create_op("k.yield", carry, ())
    regions = [Region(then_block), Region(else_block)]
    carry[:] = create_op("k.if", [condition], [x.type for x in carry], {"is_rare": is_rare}, regions).results


def emit_return(value: Value | None = None) -> None:
    """Returns from the function."""
    create_op("k.return", [value] if value else [], ())


def call(callee: str | Value, *arguments: Value, result: Type | None = None, variadic: int | None = None) -> Any:
    """Returns the result or None. `variadic` is the number of fixed parameters of a variadic C function."""
    operands, symbol = (arguments, callee) if isinstance(callee, str) else ((callee, *arguments), None)
    attributes = {key: value for key, value in (("callee", symbol), ("variadic", variadic)) if value is not None}
    op = create_op("k.call", operands, [result] if result else [], attributes)
    return op.result if result else None


def assembly(text: str, constraints: str = "", *arguments: Value, results: Sequence[Type] = ()) -> Sequence[Value]:
    return create_op("k.assembly", arguments, results, {"text": text, "constraints": constraints}).results

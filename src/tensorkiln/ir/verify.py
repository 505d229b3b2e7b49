"""The IR verifier. If a pass crashes on a module that verifies, the bug is in the pass."""

from collections.abc import Sequence

from tensorkiln.ir.builder import infer_types
from tensorkiln.ir.constraints import check_operand_types, parse_operand
from tensorkiln.ir.core import Operation, Region, Value
from tensorkiln.ir.table import REQUIRED, Trait
from tensorkiln.ir.types import Tensor, Type, get_storage_type


def verify(op: Operation) -> None:
    """Raises ModelError at the first op that violates SSA form or its declaration."""
    _verify_op(op, set())


def are_compatible(first: Type, second: Type) -> bool:
    """Whether one value could have both types. A quantized type is compared by its storage type."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return first == second
    if get_storage_type(first.element) is not get_storage_type(second.element):
        return False
    if first.shape is None or second.shape is None:
        return True
    pairs = zip(first.shape, second.shape, strict=False)
    return len(first.shape) == len(second.shape) and all(a is None or b is None or a == b for a, b in pairs)


def verify_operands(op: Operation, check_shapes: bool = True) -> None:
    """Checks the operands' count, and their constraints as far as their types are known."""
    definition = op.definition
    if not definition.accepts_operand_count(len(op.operands)):
        raise op.make_error(f"expected the operands ({', '.join(definition.operands)}), not {len(op.operands)}")
    if definition.operand_constraints:
        types = [operand.type for operand in op.operands]
        if not check_shapes:
            types = [Tensor(None, type.element) if isinstance(type, Tensor) else type for type in types]
        with op.locate_errors():
            check_operand_types(definition.operand_constraints, types)


def get_checked_operands(op: Operation, declaration: str) -> Sequence[Value]:
    """The operands of an op that has no row in the op table, such as a custom op, checked against `declaration`."""
    constraints = list(map(parse_operand, declaration.split()))
    if len(op.operands) != len(constraints):
        raise op.make_error(f"expected {len(constraints)} operands, got {len(op.operands)}")
    with op.locate_errors():
        check_operand_types(constraints, [operand.type for operand in op.operands])
    return op.operands


def verify_attributes(op: Operation) -> None:
    """Checks that the required attributes are present, and that each declared one has its kind."""
    definition = op.definition
    for name, default in definition.attributes.items():
        if default is REQUIRED and name not in op.attributes:
            raise op.make_error(f"the attribute {name} is missing")
        value, kind = op.attributes.get(name, default), definition.attribute_kinds.get(name)
        if kind and value is not default and not kind.accepts(value):
            raise op.make_error(f"the attribute {name} must be {kind.description}, got {value!r:.80}")


def _verify_op(op: Operation, visible: set[Value]) -> None:
    definition = op.definition
    for index, operand in enumerate(op.operands):
        if operand not in visible:
            raise op.make_error(f"operand {index} is used where it is not defined")
        if op not in operand.users:
            raise op.make_error(f"the use list of operand {index} does not contain this op")
    # Without inference, the declared shapes are not final, and lowering checks the derived ones.
    verify_operands(op, check_shapes=bool(definition.infer) and Trait.STALE_SHAPES not in definition.traits)
    if definition.regions not in (None, len(op.regions)):
        raise op.make_error(f"expected {definition.regions} regions, not {len(op.regions)}")
    if Trait.TERMINATOR in definition.traits and op.next is not None:
        raise op.make_error(f"a terminator must be last in its block, but {op.next.name} follows")
    verify_attributes(op)
    for region in op.regions:
        _verify_region(region, set() if Trait.ISOLATED in definition.traits else visible, definition.traits)
    _verify_types(op)


def _verify_region(region: Region, visible: set[Value], traits: Trait) -> None:
    results = [result for block in region.blocks for op in block for result in op.results]
    arguments = [argument for block in region.blocks for argument in block.arguments]
    visible.update(arguments)
    if Trait.GRAPH in traits or len(region.blocks) > 1:
        visible.update(results)
    for block in region.blocks:
        for op in block:
            _verify_op(op, visible)
            visible.update(op.results)
    visible.difference_update(arguments, results)


def _verify_types(op: Operation) -> None:
    """Checks only ops with static shapes. Every shape is static by the time of code generation."""
    is_dynamic = any(isinstance(value.type, Tensor) and not value.type.is_static for value in op.operands + op.results)
    if op.definition.infer is None or is_dynamic:
        return
    with op.locate_errors():
        expected = infer_types(op)
    actual = [result.type for result in op.results]
    if len(expected) != len(actual) or not all(map(are_compatible, expected, actual)):
        raise op.make_error(f"expected the result types {list(expected)}, not {actual}")

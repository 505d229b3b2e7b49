"""Predicates that detect the ops and types that need decomposition."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from tensorkiln.evaluate import EVALUATORS
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import Opaque, Tensor, Type

STRUCTURE = {"builtin.module", "func.func", "func.return", "stablehlo.constant", "tk.state"}
COMBINING = ("stablehlo.reduce", "stablehlo.reduce_window", "stablehlo.scatter")
CONTRACTIONS = {"stablehlo.dot_general", "stablehlo.convolution"}


def iter_defined_values(module: Operation) -> Iterator[Value]:
    for op in module.walk():
        yield from op.results
        for region in op.regions:
            for block in region.blocks:
                yield from block.arguments


def has_dynamic_shape(value: Value) -> bool:
    return isinstance(value.type, Tensor) and not value.type.is_static


def has_element(module: Operation, predicate: Callable[[Type], bool]) -> bool:
    return any(predicate(value.element) for value in iter_defined_values(module))


def is_supported(op: Operation) -> bool:
    return op.name in STRUCTURE or op.name in EVALUATORS


def is_uncommon(op: Operation) -> bool:
    if "kernel_layout" in op.attributes and (op["batch_group_count"] > 1 or any(op["window_reversal"] or ())):
        return True
    return op.name == "stablehlo.optimization_barrier" or (op.dialect in ("stablehlo", "sdy") and not is_supported(op))


def get_element_types(values: Iterable[Value]) -> list[Type]:
    return [value.element for value in values]


def has_mixed_types(op: Operation) -> bool:
    """Whether `op` computes in a different type from its operands, and must convert them first."""
    if op.name in COMBINING:
        count = len(op.results)
        return get_element_types(op.operands[:count] + op.operands[-count:]) != 2 * get_element_types(op.results)
    if op.name not in CONTRACTIONS:
        return False
    lhs, rhs, result = (value.scalar for value in (*op.operands, op.result))
    widens_integers = all(
        x.is_integer and x.bits <= result.bits for x in (lhs, rhs, result)
    )  # supported by the kernels
    return result.kind == "b" or not (lhs is rhs is result or widens_integers)


def is_resizing_bitcast(op: Operation) -> bool:
    return op.name == "stablehlo.bitcast_convert" and op.operands[0].scalar.bits != op.result.scalar.bits


def get_tuple_members(type: Type) -> Sequence[Type] | None:
    return type.parameters if isinstance(type, Opaque) and type.name == "tuple" else None

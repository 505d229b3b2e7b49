"""Canonicalization: the simplifications that are always profitable."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tensorkiln.dialects.tf import state_ops
from tensorkiln.ir import OPS, Operation, Value, create_op, get_splat_value
from tensorkiln.rewrite import RuleSet
from tensorkiln.transforms.tf import control
from tensorkiln.transforms.tf.building import constant
from tensorkiln.transforms.tf.folding import fold_constants, fold_dequantize
from tensorkiln.transforms.tf.regions import get_function_bodies

RULES = RuleSet().load(Path(__file__).with_suffix(".rules"), {"constant": constant})
RULES.add_rule("tf.Dequantize", fold_dequantize)
RULES.add_rule("*", fold_constants)


@RULES.on("tf.Assert")
def _simplify_assert(op: Operation) -> Sequence[Value] | None:
    """Erases an always-true assertion. Otherwise keeps only its constant strings, so it needs no string ops."""
    condition, *data = op.operands
    strings = [value for value in data if value.constant is not None and value.element == state_ops.STRING]
    if get_splat_value(condition.constant) is True:
        return ()
    return create_op(op.name, [condition, *strings], ()).results if len(strings) < len(data) else None


@RULES.on("tf.FakeParam")
def _fold_fake_parameter(op: Operation) -> Value | None:
    if state_ops.is_handle(op.result.element):
        return None
    return constant(np.broadcast_to(np.zeros((), op.result.scalar.dtype), [n or 0 for n in op["shape"] or ()]))


def _erase_unused_unregistered_ops(module: Operation) -> bool:
    """An unregistered op is assumed to have no side effects if it has results and no handle operand."""
    erased = False
    for op in reversed(list(module.walk())):
        is_unregistered = op.dialect == "tf" and op.name not in OPS and bool(op.results) and not op.regions
        is_unused = not any(result.users for result in op.results)
        if is_unregistered and is_unused and not any(state_ops.is_handle(operand.element) for operand in op.operands):
            op.erase()
            erased = True
    return erased


def canonicalize(module: Operation) -> None:
    changed = True
    while changed:
        RULES.apply(module)
        changed = _erase_unused_unregistered_ops(module)
        for body in get_function_bodies(module):
            changed |= control.simplify_control_flow(body)

"""The peephole optimization pass for `tfl` ops."""

from pathlib import Path

import numpy as np

from tensorkiln.dialects import func, tfl
from tensorkiln.ir import OPS, Operation, Trait, Value
from tensorkiln.rewrite import RuleSet
from tensorkiln.rewrite.cse import eliminate_common_subexpressions
from tensorkiln.transforms.tfl import conditions, constants, idioms, layers, loops, movement
from tensorkiln.transforms.tfl.conditions import get_constant_array, is_finite, is_invertible

MAX_ITERATIONS = 4


def combine_constants(op: Operation, first: Value, second: Value) -> Value | None:
    """Folds two constants of a sum or product into one, unless it is larger than both or precision is lost."""
    if not (is_finite(first) and is_finite(second)):
        return None
    a, b = get_constant_array(first), get_constant_array(second)
    if np.broadcast(a, b).size > max(a.size, b.size):
        return None
    with np.errstate(all="ignore"):
        if op.name == "tfl.mul":
            product = tfl.constant(a * b)
            return product if is_invertible(product) else None
        # Adding and then subtracting a large constant is a rounding idiom, which must be preserved.
        return tfl.constant(a + b) if max(np.abs(a).max(initial=0), np.abs(b).max(initial=0)) < 16 else None


_HELPERS = {name: helper for module in (conditions, idioms, layers, movement) for name, helper in vars(module).items()}
RULES = RuleSet(constants.RULES, loops.RULES).load(
    Path(__file__).with_suffix(".rules"),
    {**_HELPERS, "combine_constants": combine_constants, "constant": tfl.constant, "no_value": tfl.no_value},
)
for _name, _row in OPS.items():
    if _name.startswith("tfl.") and Trait.ELEMENTWISE in _row.traits:
        RULES.add_rule(_name, movement.sink_transposes)


def optimize_module(module: Operation) -> None:
    """Iterates to a fixed point: a rewrite can remove a use of a value, which enables rules that already failed."""
    previous_ops: list[Operation] = []
    for _ in range(MAX_ITERATIONS):
        eliminate_common_subexpressions(module)
        if previous_ops == (previous_ops := [op for op in module.walk() if op.operands]):
            break
        RULES.apply(module)
    for function in func.get_functions(module).values():
        func.update_type(function)

"""Shardy's annotations, which do not affect a program that runs on one device."""

from collections.abc import Sequence

from tensorkiln.ir import Operation, Value
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()
RULES.on("sdy.mesh", "sdy.sharding_group")(lambda op: ())


@RULES.on("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier", "builtin.unrealized_conversion_cast")
def _forward_operands(op: Operation) -> Sequence[Value] | None:
    """Bytecode has the casts around each annotation, between VHLO's types and the same builtin ones."""
    return op.operands if [x.element for x in op.operands] == [x.element for x in op.results] else None

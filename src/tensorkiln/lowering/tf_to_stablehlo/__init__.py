"""Lowering rules for the `tf` ops that remain once shapes are static.

An op that was deferred only for a rank or an extent is now lowered to `tfl`. The others lower directly to StableHLO.
"""

from tensorkiln.ir import Operation
from tensorkiln.lowering.tf_to_stablehlo import functions, indexing, random, windows, xla
from tensorkiln.lowering.tf_to_tfl import exact
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer

RULES = Legalizer(exact.RULES, functions.RULES, indexing.RULES, windows.RULES, random.RULES, xla.RULES)


def has_graph_ops(module: Operation) -> bool:
    """Whether `module` has calls, control flow, variables or lists, which only the graph passes remove."""
    names = {op.name for op in module.walk() if op.dialect in ("tf", "tf_executor", "tf_saved_model")}
    return any(name not in RULES for name in names)

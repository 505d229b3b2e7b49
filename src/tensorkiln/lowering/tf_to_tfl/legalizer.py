"""Sets of rules for `tf` ops."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorkiln.dialects import tf
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.dialects.tf.state_ops import TYPE_LISTS
from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.dimensions import UnresolvedShapeError
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import F32, Scalar
from tensorkiln.ir.verify import verify_attributes, verify_operands
from tensorkiln.rewrite import Rule, RuleSet

Results = Value | Sequence[Value] | None
Legalization = Callable[..., Results]  # from an op and its operands


class Legalizer(RuleSet):
    """A rule that raises UnresolvedShapeError does not match, and is retried once shapes are static."""

    def add_rule(self, root: str, rule: Rule) -> None:
        super().add_rule(root, functools.partial(_try_rule, rule))

    def op[LegalizationT: Legalization](self, names: str) -> Callable[[LegalizationT], LegalizationT]:
        """Registers a rule for the `tf` ops in `names`. It is called with the operands once their ranks are known."""

        def register_rule(legalize: LegalizationT) -> LegalizationT:
            self.on(*(f"tf.{name}" for name in names.split()))(functools.partial(_apply_if_ranked, legalize))
            return legalize

        return register_rule

    def load_typed(self, path: Path, **helpers: Any) -> None:
        """Loads the rules file at `path`. Its replacements are built by `lite`, which infers their types."""
        self.load(path, {**HELPERS, **helpers})


def _try_rule(rule: Rule, op: Operation) -> Results:
    verify_operands(op)
    verify_attributes(op)
    _verify_result_count(op)
    try:
        return rule(op)
    except UnresolvedShapeError:
        return None


def _verify_result_count(op: Operation) -> None:
    if (columns := tf.RESULTS.get(op.name)) is None or op.name in TYPE_LISTS:
        return
    _, is_repeated, counter = "".join(columns).partition("*")
    if not is_repeated:
        expected = len(columns)
    elif counter.partition(":")[0]:  # an attribute holds the count, and MLIR text omits it
        expected = max(1, len(op.results))
    else:
        expected = len(op.operands)
    require(len(op.results) == expected, f"expected {expected} results, got {len(op.results)}")


def _apply_if_ranked(legalize: Legalization, op: Operation) -> Results:
    if any(x.partial_shape is None or not isinstance(x.element, Scalar) for x in op.operands):
        return None
    return legalize(op, *op.operands)


def _build_replacement(
    name: str, operands: list[Any], attributes: Mapping[str, Any], replaced: Operation | None
) -> Results:
    """Overrides the rule compiler's builder. The root op takes the element types of the op that it replaces."""
    if not all(isinstance(x.element, Scalar) for x in operands if isinstance(x, Value)):
        raise UnresolvedShapeError  # non-numeric ops remain, and are reported with the other unsupported ops
    if replaced is None:
        return lite.build_op(name, *operands, **attributes)
    if len(replaced.results) == 1:
        return lite.build_op(name, *operands, element=replaced.result.element, **attributes)
    return lite.build_results(name, operands, [result.element for result in replaced.results], **attributes)


def _create_kind_predicate(kinds: str) -> Callable[[Value], bool]:
    return lambda x: isinstance(x.element, Scalar) and x.element.kind in kinds


_KINDS = {"integer": "iu", "float": "f", "real": "biuf", "complex": "c", "number": "biufc"}
CONDITIONS = {f"is_{name}": _create_kind_predicate(kinds) for name, kinds in _KINDS.items()}
_BUILDERS = {name: getattr(lite, name) for name in ("cast", "constant", "full_like", "index", "vector")}
HELPERS = {"_build_op": _build_replacement, "math": math, "F32": F32, **_BUILDERS, **CONDITIONS}

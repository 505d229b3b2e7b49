"""Rule sets, and the greedy driver that applies them until none fires."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorkiln.errors import RequirementError, add_context
from tensorkiln.ir import Block, Operation, Value
from tensorkiln.ir.builder import INSERTION_POINT, InsertionPoint
from tensorkiln.rewrite.compiler import TextRule, check_rule
from tensorkiln.rewrite.syntax import RuleError, RuleText, parse_rules

# Builds ops before its argument, and returns the replacements of its results. A rule that does not match returns None,
# and may leave dead ops.
Rule = Callable[[Operation], Value | Sequence[Value] | None]
ANY_OP = "*"
MAX_REWRITE_DEPTH = 200


class RuleSet:
    """Rules by the name of their root op, tried in the order in which they were added.

    A RequirementError in a rule means an invalid model, unless `is_input_verified`: then it is a bug in the rule.
    """

    def __init__(self, *included: RuleSet, is_input_verified: bool = False) -> None:
        self.is_input_verified = is_input_verified
        self.texts: list[RuleText] = [text for other in included for text in other.texts]
        self._rules: list[tuple[str, Rule]] = [entry for other in included for entry in other._rules]
        self._by_root: dict[str, list[Rule]] = {}

    def __contains__(self, name: str) -> bool:
        return any(root == name for root, _ in self._rules)

    def __iter__(self) -> Iterator[Rule]:
        return (rule for _, rule in self._rules)

    def add_rule(self, root: str, rule: Rule) -> None:
        self._rules.append((root, rule))
        self._by_root.clear()

    def on[RuleT: Rule](self, *roots: str) -> Callable[[RuleT], RuleT]:
        """Decorates a rule that is written in Python. The root `*` is any op."""

        def register_rule(rule: RuleT) -> RuleT:
            for root in roots:
                self.add_rule(root, rule)
            return rule

        return register_rule

    def load(self, path: Path, helpers: Mapping[str, Any]) -> RuleSet:
        """Adds the rules of the file `path`, whose conditions and replacements may call `helpers`."""
        return self.parse(path.read_text(encoding="utf-8"), str(path), helpers)

    def parse(self, text: str, file: str, helpers: Mapping[str, Any]) -> RuleSet:
        preceding_rules: dict[str, list[RuleText]] = {}
        for rule in parse_rules(text, file):
            check_rule(rule, preceding_rules.setdefault(rule.pattern.op, []))
            preceding_rules[rule.pattern.op].append(rule)
            self.texts.append(rule)
            self.add_rule(rule.pattern.op, TextRule(rule, helpers))
        return self

    def apply(self, target: Operation | Block) -> None:
        """Rewrites the ops nested in `target` in program order, and erases dead code.

        The ops that a rule builds are rewritten before the next op is, so each rule sees its operands in final
        form, with any refined types. An op is matched before the ops in its regions.
        """
        for block in _get_blocks(target):
            for op in block:
                self._visit_op(op, 0)
        erase_dead_code(target)

    def _visit_op(self, op: Operation, depth: int) -> None:
        if (rules := self._by_root.get(op.name)) is None:
            rules = self._by_root[op.name] = [rule for root, rule in self._rules if root in (op.name, ANY_OP)]
        if rules and (new_ops := self._rewrite_op(op, rules)) is not None:
            if depth > MAX_REWRITE_DEPTH:
                raise RuleError(f"rewriting {op.name} did not converge within {MAX_REWRITE_DEPTH} nested rewrites")
            for new in new_ops:
                if new.block is not None:
                    self._visit_op(new, depth + 1)
        elif op.regions:
            for block in _get_blocks(op):
                for inner in block:
                    self._visit_op(inner, depth)

    def _rewrite_op(self, op: Operation, rules: list[Rule]) -> list[Operation] | None:
        """Returns the ops that replaced `op`, or None if no rule fired."""
        block, previous = op.block, op.previous
        assert block is not None
        token = INSERTION_POINT.set(InsertionPoint(block, op, op.location))
        try:
            replacement = next((new for rule in rules if (new := rule(op)) is not None), None)
        except Exception as error:
            if isinstance(error, RequirementError) and not self.is_input_verified:
                raise op.make_error(str(error)) from error
            add_context(error, f"while rewriting {op.name} at {op.location}")
            raise
        finally:
            INSERTION_POINT.reset(token)
        if replacement is None:
            return None
        new_ops, cursor = [], op.previous
        while cursor is not None and cursor is not previous:
            new_ops.append(cursor)
            cursor = cursor.previous
        values = (replacement,) if isinstance(replacement, Value) else replacement
        if len(values) != len(op.results):
            raise op.make_error(f"expected {len(values)} results, not {len(op.results)}")
        operands = op.operands
        op.replace(values)
        _erase_unused(operands)
        return new_ops[::-1]


def _get_blocks(target: Operation | Block) -> list[Block]:
    return [target] if isinstance(target, Block) else [block for region in target.regions for block in region.blocks]


def _erase_unused(values: Sequence[Value]) -> None:
    """Erases the dead producers of `values`, so that use counts stay accurate while rules run."""
    pending = list(values)
    while pending:
        op = pending.pop().op
        if op is not None and op.block is not None and op.is_dead:
            pending.extend(op.operands)
            op.erase()


def erase_dead_code(target: Operation | Block) -> None:
    for block in _get_blocks(target):
        for op in reversed(list(block)):
            if op.is_dead:
                op.erase()
            elif op.regions:
                erase_dead_code(op)

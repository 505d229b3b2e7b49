"""Checks a parsed rule, and compiles it to a Python function."""

import ast
import builtins
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorkiln.ir import OPS, Operation, Trait, Value, create_op, get_splat_value
from tensorkiln.ir.operators import ALGEBRAS
from tensorkiln.rewrite.syntax import Node, RuleText

NUMBER = re.compile(r"-?(\d[\w.+-]*|inf)$")


def walk_nodes(term: Node | str) -> Iterator[Node]:
    if isinstance(term, Node):
        yield term
        for operand in term.operands:
            yield from walk_nodes(operand)


def check_rule(rule: RuleText, preceding_rules: Sequence[RuleText]) -> None:
    """Raises RuleError for a rule that names an unknown op, or that can never fire."""
    for node in (*walk_nodes(rule.pattern), *walk_nodes(rule.replacement)):
        if node.op not in OPS:
            raise rule.make_error(f"{node.op} is not in the op table")
        is_variadic = any(_is_variadic(operand) for operand in node.operands)
        if not is_variadic and not OPS[node.op].accepts_operand_count(len(node.operands)):
            raise rule.make_error(
                f"{node.op} takes ({', '.join(OPS[node.op].operands)}), got {len(node.operands)} operands"
            )
    for other in preceding_rules:
        # A Python replacement may return None, so it does not shadow later rules.
        always_fires = other.condition is None and (isinstance(other.replacement, Node) or "(" not in other.replacement)
        is_duplicate = (other.pattern, other.condition, other.replacement) == (
            rule.pattern,
            rule.condition,
            rule.replacement,
        )
        if is_duplicate or (
            always_fires
            and any(_is_generalization(order, rule.pattern, {}) for order in _enumerate_commutations(other.pattern))
        ):
            raise rule.make_error(f"can never fire: it is shadowed by the rule on line {other.line}")


def _is_variadic(term: Node | str) -> bool:
    return isinstance(term, str) and term.endswith("...")


def _is_generalization(general: Node | str, specific: Node | str, bound: dict[str, Node | str]) -> bool:
    if isinstance(general, str):
        if NUMBER.match(general):
            return general == specific
        return general == "_" or bound.setdefault(general, specific) == specific
    if isinstance(specific, str) or general.op != specific.op:
        return False
    if any(not _is_name(pair[1]) and pair not in specific.attributes for pair in general.attributes):
        return False
    for general_operand, specific_operand in itertools.zip_longest(general.operands, specific.operands):
        if general_operand is not None and _is_variadic(general_operand):
            return True
        if (
            general_operand is None
            or specific_operand is None
            or _is_variadic(specific_operand)
            or not _is_generalization(general_operand, specific_operand, bound)
        ):
            return False
    return True


def _is_name(text: str) -> bool:
    return text.isidentifier() and text not in ("True", "False", "None")


def _enumerate_commutations(term: Node | str) -> list[Node | str]:
    """Returns the variants of `term` with the operands of its commutative ops in each order."""
    if isinstance(term, str):
        return [term]
    orders = list(itertools.product(*map(_enumerate_commutations, term.operands)))
    if Trait.COMMUTATIVE in OPS[term.op].traits and len(term.operands) > 1 and not _is_variadic(term.operands[1]):
        orders += [(second, first, *remaining) for first, second, *remaining in orders]
    return [replace(term, operands=operands) for operands in dict.fromkeys(orders)]


class _Matcher:
    """Compiles a pattern to the terms of one Python condition, which binds the pattern's names."""

    def __init__(self, pattern: Node) -> None:
        self.tests: list[str] = []
        self.bound = {"root"}
        self.match_op(pattern, "root")

    def bind_name(self, name: str, source: str, equal: str = "is") -> None:
        self.tests.append(f"{name} {equal} {source}" if name in self.bound else f"[{name} := {source}]")
        self.bound.add(name)

    def match_op(self, node: Node, op: str) -> None:
        positional = [operand for operand in node.operands if not _is_variadic(operand)]
        self.tests.append(
            f"len({op}.operands) {'==' if len(positional) == len(node.operands) else '>='} {len(positional)}"
        )
        if node.binding:
            self.bind_name(node.binding, f"{op}.results[0]")
        for index, operand in enumerate(node.operands):
            self.match_operand(operand, op, index)
        for name, value in node.attributes:
            if _is_name(value):
                self.bind_name(value, f"{op}[{name!r}]", "==")
            else:
                self.tests.append(f"{op}[{name!r}] == {value}")

    def match_operand(self, term: Node | str, op: str, index: int) -> None:
        value = f"{op}.operands[{index}]"
        if isinstance(term, Node):
            inner = f"{op}_{index}"
            self.bound.add(inner)
            self.tests.append(f"({inner} := {value}.op) is not None and {inner}.name == {term.op!r}")
            self.match_op(term, inner)
        elif NUMBER.match(term):
            self.tests.append(f"get_splat_value({value}.constant) == {term}")
        elif _is_variadic(term) and term != "...":
            self.bind_name(term[:-3], f"{op}.operands[{index}:]", "==")
        elif term not in ("_", "..."):
            self.bind_name(term, value)


def _generate_expression(term: Node | str, is_root: bool = False) -> str:
    if isinstance(term, str):
        return f"*{term[:-3] or 'root.operands'}" if _is_variadic(term) else term
    entries = ["**root.attributes" if name == "..." else f"{name!r}: {value}" for name, value in term.attributes]
    operands = ", ".join(map(_generate_expression, term.operands))
    return f"_build_op({term.op!r}, [{operands}], {{{', '.join(entries)}}}, {'root' if is_root else None})"


def _build_op(name: str, operands: list[Any], attributes: dict[str, Any], replaced: Operation | None) -> Any:
    """Builds one op of a replacement. The outermost op uses the result types of `replaced` if it has no inference."""
    prototype = next((operand for operand in reversed(operands) if isinstance(operand, Value)), None)
    if prototype is not None:
        operands = [
            v if isinstance(v, Value) else ALGEBRAS[type(prototype.type)].literal(v, prototype) for v in operands
        ]
    types = [attributes.pop("type")] if "type" in attributes else None
    if types is None and replaced and OPS[name].infer is None:
        types = [result.type for result in replaced.results]
    results = create_op(name, operands, types, attributes).results
    return results[0] if len(results) == 1 else results


def has_one_use(value: Value) -> bool:
    return sum(value.users.values()) == 1


PRELUDE = {"_build_op": _build_op, "has_one_use": has_one_use, "get_splat_value": get_splat_value, "inf": float("inf")}


class TextRule:
    """A rule that is compiled on first use, because most models use only a small subset of the rules."""

    def __init__(self, text: RuleText, helpers: Mapping[str, Any]) -> None:
        self.text, self.helpers = text, helpers

    @functools.cached_property
    def function(self) -> Callable[[Operation], Any]:
        return compile_rule(self.text, self.helpers)

    def __call__(self, op: Operation) -> Any:
        return self.function(op)


def compile_rule(rule: RuleText, helpers: Mapping[str, Any]) -> Callable[[Operation], Any]:
    """A function from an op to its replacement or None, whose tracebacks point into the rules file."""
    scope = {**PRELUDE, **helpers}
    lines = ["def rule(root):"]
    for order in _enumerate_commutations(rule.pattern):
        assert isinstance(order, Node)
        matcher = _Matcher(order)
        condition = " and ".join([*matcher.tests, f"({rule.condition or True})"])
        lines.append(
            f" if {condition} and (_new := {_generate_expression(rule.replacement, True)}) is not None: return _new"
        )
    try:
        tree = ast.parse("\n".join(lines))
    except SyntaxError as error:
        raise rule.make_error(error.msg) from None
    parts = list(ast.walk(tree))
    names = [part for part in parts if isinstance(part, ast.Name)]
    defined_names = {name.id for name in names if isinstance(name.ctx, ast.Store)} | {"root", *scope, *vars(builtins)}
    if undefined_names := {name.id for name in names} - defined_names:
        raise rule.make_error(f"nothing defines {', '.join(sorted(undefined_names))}")
    for part in parts:
        if hasattr(part, "lineno"):
            vars(part).update(lineno=rule.line, end_lineno=rule.line, col_offset=0, end_col_offset=0)
    exec(compile(tree, rule.file, "exec"), scope)
    function: Callable[[Operation], Any] = scope["rule"]
    return function

"""The parser of `.rules` files.

    dialect stablehlo                                  // the prefix of op names that have none
    (add:sum (negate x) y) && has_one_use(sum) => (subtract y x)
    (tfl.(exp|log) x) => ((exponential|log) x)         // groups of alternatives expand in lockstep
    (compare {comparison_direction="GT"} x y) => (compare {comparison_direction="LT"} y x)
    (tfl.relu (tfl.conv_2d:op ...)) && unfused(op) => with_activation(op, "RELU")

In a pattern, a name binds an operand (twice: the same operand), `_` is any operand, a number is a splat
constant, and `...` or `rest...` is the remaining operands. `:name` binds an op's result, and `root` is the
matched op. An attribute's value is a name to bind or a literal to compare with.

The condition is Python, where `&&` is `and`.
The replacement, and each of its operands, is an op to build or Python without spaces
outside brackets; there, `...` is the root's operands, `{...}` its attributes, and `{type=...}` a result type.
An indented line continues the previous rule.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

ALTERNATIVES = re.compile(r"(?<=[(.\"])\(([\w.\-]+(?:\|[\w.\-]+)+)\)|(?<=[\s=])\(([\w.\-]+(?:\|[\w.\-]+)+)\)")
HEAD = re.compile(r"\(([\w.]+)(?::(\w+))?")


class RuleError(Exception):
    """An error in a rules file: a bug in the compiler, never in a model."""


@dataclass(frozen=True, slots=True)
class Node:
    """An op to match or to build. Operands that are not ops, and attribute values, are source text."""

    op: str
    binding: str | None
    attributes: tuple[tuple[str, str], ...]
    operands: tuple[Node | str, ...]


@dataclass(frozen=True, slots=True)
class RuleText:
    pattern: Node
    condition: str | None
    replacement: Node | str
    file: str
    line: int

    def make_error(self, message: str) -> RuleError:
        return RuleError(f"{self.file}:{self.line}: {message}")


def parse_rules(text: str, file: str) -> Iterator[RuleText]:
    dialect = ""
    for line, statement in _split_statements(text):
        if statement.startswith("dialect "):
            dialect = statement.split()[1]
            continue
        try:
            for variant in _expand_alternatives(statement):
                left, arrow, replacement = variant.partition(" => ")
                pattern, _, condition = left.partition(" && ")
                root = _parse_term(pattern.strip(), dialect)
                if not arrow or not isinstance(root, Node):
                    raise ValueError("expected `(pattern) && condition => replacement`")
                test = condition.replace(" && ", " and ").strip()
                yield RuleText(root, test or None, _parse_term(replacement.strip(), dialect), file, line)
        except ValueError as error:
            raise RuleError(f"{file}:{line}: {error}") from None


def _split_statements(text: str) -> list[tuple[int, str]]:
    statements: list[tuple[int, str]] = []
    for number, line in enumerate(text.splitlines(), 1):
        code = re.sub(r"(^|\s\s)\s*//.*", "", line).rstrip()
        if code[:1].isspace() and statements:
            start, earlier = statements.pop()
            statements.append((start, f"{earlier} {code.strip()}"))
        elif code:
            statements.append((number, code))
    return statements


def _expand_alternatives(statement: str) -> Iterator[str]:
    segments = [segment for segment in ALTERNATIVES.split(statement) if segment is not None]
    choices = [group.split("|") for group in segments[1::2]]
    if len({len(group) for group in choices}) > 1:
        raise ValueError("groups of alternatives differ in length")
    for chosen in zip(*choices, strict=True) if choices else [()]:
        segments[1::2] = chosen
        yield "".join(segments)


def _parse_term(text: str, dialect: str) -> Node | str:
    if not (head := HEAD.match(text)):
        return text
    if not text.endswith(")"):
        raise ValueError(f"expected `)` to end {text}")
    terms = _split_top_level(text[head.end() : -1], " ")
    attributes = []
    if terms and terms[0].startswith("{"):
        for entry in _split_top_level(terms.pop(0)[1:-1], ","):
            name, _, value = entry.partition("=")
            attributes.append((name.strip(), value.strip() or name))
    op = head[1] if "." in head[1] else f"{dialect}.{head[1]}"
    return Node(op, head[2], tuple(attributes), tuple(_parse_term(term, dialect) for term in terms))


def _split_top_level(text: str, separator: str) -> list[str]:
    """Splits outside brackets and strings."""
    parts, depth = [""], 0
    for token in re.findall(r'"[^"]*"|.', text):
        depth += (token in "([{") - (token in ")]}")
        if depth < 0:
            break
        if token == separator and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    if depth:
        raise ValueError(f"unbalanced brackets in {text.strip()}")
    return [part.strip() for part in parts if part.strip()]

"""A cursor over MLIR text. Its position is always the start of a token."""

import bisect
import functools
import re
from collections.abc import Callable

from tensorkiln.errors import ModelError
from tensorkiln.ir import Location
from tensorkiln.ir.limits import MAX_NESTING_DEPTH

EXCERPT_RADIUS = 60  # characters shown on each side of an error

NAME = re.compile(r"[A-Za-z_][\w$.]*", re.ASCII)
INTEGER = re.compile(r"-?(?:0x[0-9a-fA-F]{1,64}|[0-9]{1,64})")
STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"')
_SPACE = re.compile(r"(?:\s++|//[^\r\n]*+)*+")
_ESCAPE = re.compile(rb"\\([0-9a-fA-F]{2}|.)")
_ESCAPED = {b"n": b"\n", b"t": b"\t", b'"': b'"', b"\\": b"\\"}


class ParseError(ModelError):
    """Invalid MLIR text. The message shows the source line, with a caret under the error column."""

    def __init__(self, location: Location, message: str, line: str = "") -> None:
        super().__init__(location, message, line)
        self.location, self.message, self.line = location, message, line

    @property
    def summary(self) -> str:
        return f"{self.location}: {self.message}"

    def __str__(self) -> str:
        column = self.location.column - 1
        start = max(0, column - EXCERPT_RADIUS)
        excerpt = "".join(c if c.isprintable() else " " for c in self.line[start : column + EXCERPT_RADIUS])
        return f"{self.summary}\n{excerpt}\n{' ' * (column - start)}^"


class Scanner:
    def __init__(self, text: str, file: str) -> None:
        self.text, self.file = text, file
        self.depth = self.max_depth = 0
        self.position = 0
        self.advance_to(0)

    def advance_to(self, position: int) -> None:
        self.position = _SPACE.match(self.text, position).end()  # type: ignore[union-attr]

    @property
    def at_end(self) -> bool:
        return self.position == len(self.text)

    def is_at(self, token: str | tuple[str, ...]) -> bool:
        return self.text.startswith(token, self.position)

    def accept(self, punctuation: str) -> bool:
        if is_match := self.text.startswith(punctuation, self.position):
            self.advance_to(self.position + len(punctuation))
        return is_match

    def accept_word(self, word: str) -> bool:
        match = NAME.match(self.text, self.position)
        return match is not None and match[0] == word and self.accept(word)

    def expect(self, *tokens: str) -> None:
        for token in tokens:
            if not self.accept(token):
                raise self.make_error(f"expected '{token}'")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.position):
            self.advance_to(match.end())
        return match

    def expect_pattern(self, pattern: re.Pattern[str], description: str) -> str:
        if (match := self.match(pattern)) is None:
            raise self.make_error(f"expected {description}")
        return match[0]

    def parse_name(self) -> str:
        return self.expect_pattern(NAME, "a name")

    def parse_integer(self) -> int:
        literal = self.expect_pattern(INTEGER, "an integer")
        return int(literal, 16 if "x" in literal else 10)

    def parse_raw_string(self) -> bytes:
        start = self.position
        quoted = self.expect_pattern(STRING, "a string")
        try:
            return _ESCAPE.sub(_unescape, quoted[1:-1].encode(errors="surrogateescape"))
        except ValueError:
            raise self.make_error("the string has an unknown escape", start) from None

    def parse_string(self) -> str:
        return self.parse_raw_string().decode(errors="surrogateescape")

    def parse_name_or_string(self) -> str:
        return self.parse_string() if self.is_at('"') else self.parse_name()

    def parse_hex_string(self) -> bytes:
        end = self.text.find('"', self.position + 1)
        if end < 0 or not self.is_at('"0x'):
            raise self.make_error("expected a string of hex digits that starts with 0x")
        try:
            data = bytes.fromhex(self.text[self.position + 3 : end])
        except ValueError:
            raise self.make_error("expected pairs of hex digits") from None
        self.advance_to(end + 1)
        return data

    def parse_separated[T](self, parse_item: Callable[[], T]) -> list[T]:
        items = [parse_item()]
        while self.accept(","):
            items.append(parse_item())
        return items

    def parse_enclosed[T](self, brackets: str, parse_item: Callable[[], T]) -> list[T]:
        """Parses zero or more comma-separated items between `brackets`."""
        self.expect(brackets[0])
        if self.accept(brackets[1]):
            return []
        self.increase_depth()
        items = self.parse_separated(parse_item)
        self.depth -= 1
        self.expect(brackets[1])
        return items

    def increase_depth(self, levels: int = 1) -> None:
        self.depth += levels
        self.max_depth = max(self.max_depth, self.depth)
        if self.depth > MAX_NESTING_DEPTH:
            raise self.make_error(f"the text nests more than {MAX_NESTING_DEPTH} deep")

    @functools.cached_property
    def line_starts(self) -> list[int]:
        return [0, *(newline.end() for newline in re.finditer("\n", self.text))]

    def get_location(self, position: int) -> Location:
        line = bisect.bisect_right(self.line_starts, position)
        return Location("", self.file, line, position - self.line_starts[line - 1] + 1)

    def make_error(self, message: str, position: int | None = None) -> ParseError:
        position = self.position if position is None else position
        location = self.get_location(position)
        line = self.text[position - location.column + 1 : position + EXCERPT_RADIUS].partition("\n")[0]
        return ParseError(location, message, line)


def _unescape(escape: re.Match[bytes]) -> bytes:
    return _ESCAPED.get(escape[1]) or bytes.fromhex(escape[1].decode())

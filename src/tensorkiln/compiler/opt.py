"""Running passes on MLIR text."""

import re
from collections.abc import Iterable, Iterator

from tensorkiln.compiler.garbage_collection import raise_gc_threshold
from tensorkiln.compiler.pass_manager import run_pipeline
from tensorkiln.compiler.pass_table import get_pass
from tensorkiln.dialects import func
from tensorkiln.errors import ModelError, report_internal_errors
from tensorkiln.formats.mlir.parser import parse_module
from tensorkiln.formats.mlir.printer import print_op
from tensorkiln.formats.mlir.reader import prepare_for_passes
from tensorkiln.formats.mlir.scanner import ParseError
from tensorkiln.ir import verify

SPLIT_MARKER = "// -----"
_SPLIT = re.compile(rf"^[ \t]*{SPLIT_MARKER}.*$", re.MULTILINE)
_EXPECTED_ERROR = re.compile(r"//\s*expected-error\s*(?:@(?P<where>[-+]\d{1,9}|below|above))?\s*\{\{(?P<words>.*)\}\}")


@raise_gc_threshold()
@report_internal_errors()
def opt(text: str, passes: Iterable[str] = (), *, file: str = "<text>", locations: bool = False) -> str:
    """Parses `text`, runs `passes` on the module, and returns it as text."""
    module = parse_module(text, file)
    if names := [passes] if isinstance(passes, str) else list(passes):
        declarations = prepare_for_passes(module)
        run_pipeline(module, list(map(get_pass, names)))
        first, defined = module.body.first, func.get_functions(module)
        for declaration in declarations:
            if declaration["sym_name"] not in defined:
                module.body.insert(declaration, first)
        verify(module)
    return print_op(module, locations)


def split_cases(text: str) -> list[str]:
    """The cases between `// -----` lines, each after enough empty lines to keep its line numbers."""
    cases, line = [], 0
    for case in _SPLIT.split(text):
        cases.append("\n" * line + case)
        line += case.count("\n")
    return cases


def parse_expected_errors(text: str) -> Iterator[tuple[int, str]]:
    """Yields the line and text of each `// expected-error@+1 {{text}}`; `@below` and `@above` skip other comments."""
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if match := _EXPECTED_ERROR.search(line):
            step = {"below": 1, "above": -1}.get(match["where"], 0)
            target = number + (step or int(match["where"] or 0))
            while step and 0 < target <= len(lines) and lines[target - 1].lstrip().startswith("//"):
                target += step
            yield target, match["words"]


def verify_diagnostics(text: str, passes: Iterable[str], *, file: str, locations: bool = False) -> str:
    """Like `opt`, but errors must match the `expected-error` comments. An error without a line matches by text."""
    unmatched, result = list(parse_expected_errors(text)), ""
    try:
        result = opt(text, passes, file=file, locations=locations)
    except ModelError as error:
        message = error.summary if isinstance(error, ParseError) else str(error)
        lines = [int(line) for line in re.findall(rf"{re.escape(file)}:(\d+):", message)]
        remaining = [
            (line, expected_text)
            for line, expected_text in unmatched
            if expected_text not in message or (lines and line not in lines)
        ]
        if len(remaining) == len(unmatched):
            raise
        unmatched = remaining
    if unmatched:
        raise ModelError(
            "\n".join(
                f"{file}:{line}: expected an error that says: {expected_text}" for line, expected_text in unmatched
            )
        )
    return result

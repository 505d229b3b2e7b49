"""Parses MLIR text into a module."""

import sys

from tensorkiln.dialects import func
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.mlir.assembly_formats import READERS
from tensorkiln.formats.mlir.attribute_parser import RESOURCES
from tensorkiln.formats.mlir.op_parser import OpParser
from tensorkiln.formats.mlir.structure import check_structure
from tensorkiln.ir import Operation, verify
from tensorkiln.ir.limits import MAX_NESTING_DEPTH

FRAMES_PER_LEVEL = 10  # Python stack frames per nesting level


def parse_module(text: str, file: str = "<text>") -> Operation:
    """Returns a verified module. Top-level ops are wrapped in an implicit module."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + FRAMES_PER_LEVEL * MAX_NESTING_DEPTH))
    parser = OpParser(text, file, READERS)
    module = func.create_module()
    module.location = parser.get_location(0)
    while not parser.at_end:
        if parser.is_at(("#", "!")):
            parser.parse_alias_definition()
        elif parser.is_at(RESOURCES):
            parser.parse_resource_section()
        else:
            module.body.insert(parser.parse_statement())
    parser.require_defined(parser.scopes[0])
    parser.resolve_successors(parser.scopes[0], {})
    if (first_op := module.body.first) and first_op is module.body.last and first_op.name == "builtin.module":
        module = first_op.detach()
    _verify_module(module, parser)
    parser.read_locations()
    return module


def _verify_module(module: Operation, parser: OpParser) -> None:
    """Must run while op locations are still positions in the text, so that errors can show the source line."""
    try:
        check_structure(module)
        verify(module)
    except ModelError as error:
        message = str(error)
        for op in module.walk():
            if message.startswith(prefix := str(op.make_error(""))):
                position = parser.line_starts[op.location.line - 1] + op.location.column - 1
                raise parser.make_error(f"{op.name}: {message.removeprefix(prefix)}", position) from None
        raise UnsupportedError(f"{parser.file}: {message}") from None

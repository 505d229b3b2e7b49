"""Prints ops as MLIR text."""

from tensorkiln.formats.mlir.assembly_formats import WRITERS
from tensorkiln.formats.mlir.op_printer import OpPrinter
from tensorkiln.ir import Operation


def print_op(op: Operation, locations: bool = False, max_elements: int | None = None) -> str:
    """Constants of more than `max_elements` elements are elided, so such text does not round-trip."""
    return OpPrinter(op, WRITERS, locations, max_elements).format_statement(op) + "\n"

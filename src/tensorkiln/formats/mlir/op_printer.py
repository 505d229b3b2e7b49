"""Printing the generic op format and regions. Custom assembly formats use these primitives."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from tensorkiln.formats.mlir import hlo_attributes
from tensorkiln.formats.mlir.attribute_printer import AttributePrinter, print_location, quote_string
from tensorkiln.formats.mlir.attributes import SUCCESSORS, Integer, Successors, Verbatim
from tensorkiln.ir import Block, Operation, Region, Trait, Value
from tensorkiln.ir.types import Function

INDENT = "  "


class OpPrinter(AttributePrinter):
    """`assembly_formats` maps an op or dialect name to a writer, which returns None to select the generic format."""

    def __init__(
        self,
        root: Operation,
        assembly_formats: Mapping[str, Callable[[OpPrinter, Operation], str | None]],
        locations: bool = False,
        max_elements: int | None = None,
    ) -> None:
        super().__init__(max_elements)
        self.assembly_formats, self.locations = assembly_formats, locations
        self.indent = ""
        self.names: dict[Value, str] = {}
        self.number_regions(root, self.number_results(root, 0), 0)

    def number_results(self, op: Operation, number: int) -> int:
        for position, result in enumerate(op.results):
            self.names[result] = f"%{number}#{position}" if len(op.results) > 1 else f"%{number}"
        return number + bool(op.results)

    def number_regions(self, op: Operation, first_value: int, first_argument: int) -> None:
        """Numbers a region's local values before those of its nested regions, as MLIR does."""
        if Trait.ISOLATED in op.definition.traits:
            first_value = first_argument = 0
        for region in op.regions:
            value, argument = first_value, first_argument
            for block in region.blocks:
                for parameter in block.arguments:
                    if block is region.blocks[0]:
                        self.names[parameter], argument = f"%arg{argument}", argument + 1
                    else:
                        self.names[parameter], value = f"%{value}", value + 1
                for inner in block:
                    value = self.number_results(inner, value)
            for inner in (inner for block in region.blocks for inner in block if inner.regions):
                self.number_regions(inner, value, argument)

    def format_statement(self, op: Operation) -> str:
        results = ""
        if op.results:
            results = self.names[op.results[0]].partition("#")[0]
            results += f":{len(op.results)} = " if len(op.results) > 1 else " = "
        write_format = self.assembly_formats.get(op.name) or self.assembly_formats.get(op.dialect)
        text = (write_format and write_format(self, op)) or self.format_generic(op)
        return f"{results}{text} loc({print_location(op.location)})" if self.locations else results + text

    def format_generic(self, op: Operation) -> str:
        text, attributes = f"{quote_string(op.name)}({self.format_values(op.operands)})", self.get_typed_attributes(op)
        if isinstance(attributes.get(SUCCESSORS), Successors):
            text += f"[{', '.join(f'^bb{block}' for block in attributes.pop(SUCCESSORS))}]"
        if op.regions:
            text += f" ({', '.join([self.format_region(region) for region in op.regions])})"
        return f"{text}{self.format_attributes(attributes)} : {self.format_signature(op)}"

    def get_typed_attributes(self, op: Operation) -> dict[str, Any]:
        """Returns the attributes of `op`, with built-in values converted to the types that its dialect requires."""
        if op.dialect in ("stablehlo", "chlo"):
            return hlo_attributes.to_mlir_attributes(op)
        if op.dialect == "tfl":
            return {name: _convert_tfl_attribute(value) for name, value in op.attributes.items() if value is not None}
        defaults = op.definition.attributes
        return {
            name: value
            for name, value in op.attributes.items()
            if value is not None or defaults.get(name, False) is not None or op.dialect == "tf"
        }

    def format_attributes(
        self, attributes: Mapping[str, Any], excluded: Collection[str] = (), keyword: str = ""
    ) -> str:
        remaining = {name: value for name, value in attributes.items() if name not in excluded}
        return f"{keyword} {self.format_dictionary(remaining)}" if remaining else ""

    def format_values(self, values: Iterable[Value]) -> str:
        return ", ".join([self.names.get(value, "%<unknown>") for value in values])

    def format_types(self, values: Iterable[Value]) -> str:
        return ", ".join([str(value.type) for value in values])

    def format_arguments(self, block: Block) -> str:
        return ", ".join(f"{self.names[argument]}: {argument.type}" for argument in block.arguments)

    def format_signature(self, op: Operation) -> str:
        return str(Function(tuple([x.type for x in op.operands]), tuple([x.type for x in op.results])))

    def format_region(self, region: Region, arguments: bool = True) -> str:
        """`arguments` is False if the op's assembly format has already printed the entry block's arguments."""
        outer = self.indent
        self.indent += INDENT
        lines = ["{"]
        for position, block in enumerate(region.blocks):
            if position or (arguments and (block.arguments or block.first is None)):
                lines.append(
                    f"{outer}^bb{position}" + (f"({self.format_arguments(block)}):" if block.arguments else ":")
                )
            for op in block:
                lines.append(self.indent + self.format_statement(op))
        self.indent = outer
        return "\n".join([*lines, outer + "}"])


def _convert_tfl_attribute(value: Any) -> Any:
    if isinstance(value, bytes):
        return Verbatim(f'#tfl<const_bytes : "0x{value.hex().upper()}">')
    return Integer(value).with_format("{} : i32") if type(value) is int and abs(value) < 2**31 else value

"""Parsing the generic op format, regions and value names. Custom assembly formats use these primitives."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorkiln.dialects.registry import declare_dialect
from tensorkiln.formats.mlir import hlo_attributes
from tensorkiln.formats.mlir.attribute_parser import AttributeParser
from tensorkiln.formats.mlir.attributes import SUCCESSORS, Successors, Verbatim
from tensorkiln.formats.mlir.scanner import NAME
from tensorkiln.ir import OPS, UNKNOWN, Block, Operation, Region, Trait, Value
from tensorkiln.ir.types import Opaque, Scalar, Type

Argument = tuple[str, Value]

_VALUE = re.compile(r"(%[\w$.-]+)(?:#([0-9]{1,9}))?", re.ASCII)
_RESULT = re.compile(r"(%[\w$.-]+)(?:\s*:\s*([0-9]{1,9}))?", re.ASCII)
_LABEL = re.compile(r"\^[\w$.-]+", re.ASCII)
_LOCATION = re.compile(r"loc\s*\(")
_UNRESOLVED_TYPE = Opaque("!unknown")
_ONLY_IN_MHLO = {"add_dependency", "bitcast", "copy", "domain", "fusion", "stochastic_convert"}
_MHLO_IN_CHLO = {"erf": "chlo.erf", "topk": "chlo.top_k"}


@dataclass(slots=True)
class OperationState:
    """The components of an op that have been parsed so far."""

    name: str
    operands: list[Value] = field(default_factory=list)
    types: Sequence[Type] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: list[Region] = field(default_factory=list)


@dataclass(slots=True)
class Scope:
    """The value names of one region, with its unresolved forward references and branches."""

    values: dict[str, Sequence[Value]] = field(default_factory=dict)
    # name -> (result index, placeholder value, position of the use)
    forward_references: dict[str, list[tuple[int, Value, int]]] = field(default_factory=dict)
    branches: list[tuple[dict[str, Any], list[str], int]] = field(default_factory=list)  # attributes, labels, position


class OpParser(AttributeParser):
    """`assembly_formats` maps an op or dialect name to the reader of its custom assembly format."""

    def __init__(
        self, text: str, file: str, assembly_formats: Mapping[str, Callable[[OpParser, OperationState], None]]
    ) -> None:
        super().__init__(text, file)
        self.assembly_formats = assembly_formats
        self.scopes = [Scope()]
        self.names: dict[str, str] = {}
        self.locations: list[tuple[Operation, int]] = []  # parsed last: their aliases may be defined at the end

    def parse_statement(self) -> Operation:
        start = self.position
        groups = self.parse_separated(self.parse_result_group) if self.is_at("%") else []
        if groups:
            self.expect("=")
        op = self.parse_operation()
        if groups and (name_count := sum(count for _, count in groups)) != len(op.results):
            raise self.make_error(f"{op.name} has {len(op.results)} results, not {name_count}", start)
        first = 0
        for name, count in groups:
            self.define_values(name, op.results[first : first + count], start)
            first += count
        return op

    def parse_result_group(self) -> tuple[str, int]:
        if (match := self.match(_RESULT)) is None:
            raise self.make_error("expected a value")
        return match[1], int(match[2] or 1)

    def parse_operation(self) -> Operation:
        start = self.position
        if self.is_at('"'):
            state = OperationState(self.canonicalize_name(self.parse_string()))
            self.parse_generic(state)
        else:
            state = OperationState(self.canonicalize_name(self.expect_pattern(NAME, "an operation")))
            if (
                read_format := self.assembly_formats.get(state.name)
                or self.assembly_formats.get(state.name.partition(".")[0])
            ) is None:
                message = f"the custom format of {state.name} is not known; write it in the generic format"
                raise self.make_error(message, start)
            read_format(self, state)
        op = self.create_operation(state, start)
        if (location := self.skip_location()) is not None:
            self.locations.append((op, location))
        return op

    def canonicalize_name(self, source_name: str) -> str:
        """Returns the op's in-memory name, and declares its dialect on first use."""
        if source_name not in self.names:
            dialect, dot, name = source_name.partition(".")
            if not dot:
                full_name = (
                    f"{'builtin' if source_name in ('module', 'unrealized_conversion_cast') else 'func'}.{source_name}"
                )
            elif dialect == "mhlo" and name not in _ONLY_IN_MHLO:
                full_name = _MHLO_IN_CHLO.get(name, f"stablehlo.{name}")
            else:
                full_name = source_name
            declare_dialect(full_name.partition(".")[0])
            self.names[source_name] = full_name
        return self.names[source_name]

    def parse_generic(self, state: OperationState) -> None:
        state.operands = self.parse_enclosed("()", self.parse_operand)
        if self.is_at("["):
            self.record_branch(state, self.parse_enclosed("[]", self.parse_label))
        self.parse_properties(state)
        if self.accept("("):
            state.regions = self.parse_separated(self.parse_region)
            self.expect(")")
        self.parse_attributes(state)
        self.parse_signature(state)

    def create_operation(self, state: OperationState, start: int) -> Operation:
        attributes = state.attributes
        if state.name.startswith(("stablehlo.", "chlo.")) and attributes:
            try:
                attributes = hlo_attributes.flatten_attributes(state.name, attributes)
            except ValueError as error:
                raise self.make_error(str(error), start) from None
        op = Operation(state.name, state.operands, state.types, attributes, state.regions, self.get_location(start))
        if state.name in OPS and Trait.CONSTANT in OPS[state.name].traits:
            value, type = attributes.get("value"), state.types[0] if len(state.types) == 1 else None
            if isinstance(value, int | float) and isinstance(type, Scalar):
                attributes["value"] = np.array(value).astype(type.dtype)
            elif type is None or not isinstance(value, np.ndarray | Verbatim):
                raise self.make_error("a constant needs one result and a dense value", start)
        return op

    def skip_location(self) -> int | None:
        if not _LOCATION.match(self.text, start := self.position):
            return None
        self.expect("loc")
        self.parse_verbatim(expand=False)
        return start

    def read_locations(self) -> None:
        for op, position in self.locations:
            self.position = position
            if (location := self.parse_location()) != UNKNOWN:
                op.location = location

    # Op components.

    def parse_properties(self, state: OperationState) -> None:
        if self.accept("<"):
            state.attributes.update(self.parse_dictionary())
            self.expect(">")

    def parse_attributes(self, state: OperationState) -> None:
        if self.is_at("{") and not self.is_at("{-#"):
            state.attributes.update(self.parse_dictionary())

    def parse_signature(self, state: OperationState) -> None:
        """`: (operand types) -> result types`"""
        self.expect(":")
        start, type = self.position, self.parse_function_type()
        self.check_types(state.operands, type.inputs, start)
        state.types = type.results

    def parse_operands(self) -> list[Value]:
        """Parses zero or more operands, and consumes a trailing comma."""
        values = []
        while self.is_at("%"):
            values.append(self.parse_operand())
            if not self.accept(","):
                break
        return values

    def parse_typed_operands(self) -> list[Value]:
        """`%a, %b : types`, or nothing."""
        if values := self.parse_operands():
            self.expect(":")
            self.check_types(values, self.parse_types())
        return values

    def check_types(self, values: Sequence[Value], types: Sequence[Type], position: int | None = None) -> None:
        if len(values) != len(types):
            raise self.make_error(f"expected {len(values)} operand types, not {len(types)}", position)
        for value, type in zip(values, types, strict=True):
            if value.type is _UNRESOLVED_TYPE:
                value.type = type
            elif value.type is not type and value.type != type:
                raise self.make_error(f"a value of type {value.type} is used as {type}", position)

    # Names.

    def parse_value_name(self) -> str:
        return self.expect_pattern(re.compile(r"%[\w$.-]+", re.ASCII), "a value")

    def parse_operand(self) -> Value:
        if (match := self.match(_VALUE)) is None:
            raise self.make_error("expected a value")
        name, result_index = match[1], int(match[2] or 0)
        for scope in reversed(self.scopes):
            if (values := scope.values.get(name)) is not None:
                return self.get_result(name, values, result_index, match.start())
        forward_reference = Value(_UNRESOLVED_TYPE)
        self.scopes[-1].forward_references.setdefault(name, []).append((result_index, forward_reference, match.start()))
        return forward_reference

    def get_result(self, name: str, values: Sequence[Value], result_index: int, position: int) -> Value:
        if result_index >= len(values):
            raise self.make_error(f"{name} has only {len(values)} results", position)
        return values[result_index]

    def define_values(self, name: str, values: Sequence[Value], position: int) -> None:
        scope = self.scopes[-1]
        if name in scope.values:
            raise self.make_error(f"{name} is defined twice", position)
        scope.values[name] = values
        for result_index, forward_reference, use in scope.forward_references.pop(name, ()):
            value = self.get_result(name, values, result_index, use)
            self.check_types([forward_reference], [value.type], use)
            forward_reference.replace_uses(value)

    def require_defined(self, scope: Scope) -> None:
        for name, uses in scope.forward_references.items():
            raise self.make_error(f"{name} is not defined", uses[0][2])

    # Regions.

    def parse_argument(self) -> Argument:
        name = self.parse_value_name()
        self.expect(":")
        value = Value(self.parse_type())
        self.skip_location()
        return name, value

    def parse_label(self) -> str:
        return self.expect_pattern(_LABEL, "a block")

    def record_branch(self, state: OperationState, labels: list[str]) -> None:
        self.scopes[-1].branches.append((state.attributes, labels, self.position))

    def parse_region(self, arguments: Sequence[Argument] = (), isolated: bool = False) -> Region:
        """`arguments` are the entry block's arguments, if the op's assembly format has already declared them."""
        self.expect("{")
        self.increase_depth()
        outer = self.scopes
        self.scopes = [scope := Scope()] if isolated else [*outer, scope := Scope()]
        blocks: dict[str, Block] = {}
        if arguments or not self.is_at(("^", "}")):
            blocks[""] = self.parse_block(arguments)
        while not self.accept("}"):
            start, label = self.position, self.parse_label()
            if label in blocks:
                raise self.make_error(f"{label} is defined twice", start)
            arguments = self.parse_enclosed("()", self.parse_argument) if self.is_at("(") else ()
            self.expect(":")
            blocks[label] = self.parse_block(arguments)
        self.resolve_successors(scope, blocks)
        if isolated:
            self.require_defined(scope)
        self.scopes = outer
        for name, uses in scope.forward_references.items():
            outer[-1].forward_references.setdefault(name, []).extend(uses)
        self.depth -= 1
        return Region(*blocks.values())

    def parse_block(self, arguments: Sequence[Argument]) -> Block:
        block = Block()
        for name, value in arguments:
            self.define_values(name, (value,), self.position)
            block.arguments.append(value)
        while not self.is_at(("^", "}")):
            block.insert(self.parse_statement())
        return block

    def resolve_successors(self, scope: Scope, blocks: dict[str, Block]) -> None:
        block_indices = {label: position for position, label in enumerate(blocks)}
        for attributes, labels, position in scope.branches:
            if missing := [label for label in labels if label not in block_indices]:
                raise self.make_error(f"{missing[0]} is not defined", position)
            attributes[SUCCESSORS] = Successors(block_indices[label] for label in labels)

    def parse_terminated_region(self, terminator: str, arguments: Sequence[Argument] = ()) -> Region:
        """Parses a single-block region whose `terminator` is implicit if it has no operands."""
        start, region = self.position, self.parse_region(arguments)
        if len(region.blocks) > 1:
            raise self.make_error("expected a region of one block", start)
        region = region if region.blocks else Region(Block())
        if region.block.last is None or region.block.last.name != terminator:
            region.block.insert(Operation(terminator, location=self.get_location(start)))
        return region

"""Parses the ops, regions and values of a bytecode file into a module."""

import enum
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.mlir.attributes import Verbatim
from tensorkiln.formats.mlir.bytecode import encodings, vhlo
from tensorkiln.formats.mlir.bytecode.tables import Decoder, OpName, Section, Tables, Version
from tensorkiln.formats.mlir.structure import check_structure
from tensorkiln.ir import Block, Operation, Region, Value, verify
from tensorkiln.ir.limits import MAX_NESTING_DEPTH, raise_recursion_limit

_UNVERSIONED_DIALECTS = ("stablehlo", "chlo", "mhlo", "func", "tf", "tfl")


class OpPart(enum.IntEnum):
    """Bits of the encoding mask that specifies which components an op has."""

    ATTRIBUTES = 0x01
    RESULTS = 0x02
    OPERANDS = 0x04
    SUCCESSORS = 0x08
    REGIONS = 0x10
    USE_LIST_ORDERS = 0x20
    PROPERTIES = 0x40


def parse_bytecode(data: bytes | memoryview) -> Operation:
    """Returns the verified StableHLO module encoded in `data`."""
    raise_recursion_limit()
    tables = Tables(memoryview(data), encodings.ATTRIBUTES, encodings.TYPES)
    if unversioned := [op for op in tables.op_names if op.dialect in _UNVERSIONED_DIALECTS]:
        raise UnsupportedError(
            f"the MLIR bytecode holds {'.'.join(unversioned[0])[:60]!a}, whose encoding is not stable; "
            "save the module as text, or as a StableHLO portable artifact"
        )
    parser = _Parser(tables, tables.sections[Section.IR])
    match list(parser.read_block(_Scope([]), 0)):
        case [module] if module.name == "builtin.module":
            check_structure(module.detach())
            verify(module)
            return module
    raise parser.make_error("expected one module at the top level")


class _Scope:
    """The values visible in a region, by index. The region's local values follow those of enclosing regions."""

    def __init__(self, values: list[Value | None], local_count: int = 0) -> None:
        self.values, self.next_index = values, len(values)
        values += [None] * local_count


class _Parser(Decoder):
    def define_values(self, scope: _Scope, values: Iterable[Value]) -> None:
        for value in values:
            self.read_entry(scope.values, scope.next_index)
            scope.values[scope.next_index] = value
            scope.next_index += 1

    def read_operand(self, scope: _Scope) -> Value:
        if (value := self.read_entry(scope.values)) is None:
            raise self.make_error("a value is used before its definition")
        return value

    def read_region(self, outer_values: list[Value | None], depth: int) -> Region:
        if depth > MAX_NESTING_DEPTH:
            raise UnsupportedError(f"regions nest over {MAX_NESTING_DEPTH} deep")
        if not (block_count := self.read_unsigned()):
            return Region()
        outer_count, value_count = len(outer_values), self.read_unsigned()
        if value_count > self.end - self.position:
            raise self.make_error(f"{self.end - self.position} bytes cannot define {value_count} values")
        scope = _Scope(outer_values, value_count)
        region = Region(*[self.read_block(scope, depth) for _ in range(block_count)])
        del outer_values[outer_count:]
        return region

    def read_block(self, scope: _Scope, depth: int) -> Block:
        op_count, has_arguments = self.read_flagged()
        block = Block(self.read_list(self.read_argument_type) if has_arguments else ())
        self.define_values(scope, block.arguments)
        if has_arguments and self.tables.version >= Version.USE_LIST_ORDERS and self.read_byte():
            self.skip_use_list_orders(len(block.arguments))
        for _ in range(op_count):
            op = block.insert(self.read_op(scope, depth))
            for region in op.regions if op.name == "func.func" else ():
                for body in region.blocks:
                    if body.last and body.last.name == "stablehlo.return":  # VHLO has one op for both returns
                        body.last.name = "func.return"
        return block

    def read_argument_type(self) -> Any:
        is_flagged = self.tables.version >= Version.OPTIONAL_ARGUMENT_LOCATIONS
        index, has_location = self.read_flagged() if is_flagged else (self.read_unsigned(), True)
        if has_location:
            self.read_unsigned()
        return self.read_type(index=index)

    def skip_use_list_orders(self, value_count: int) -> None:
        for _ in range(self.read_unsigned() if value_count > 1 else 1):
            if value_count > 1:
                self.read_unsigned()  # the value's index
            for _ in range(self.read_flagged()[0]):
                self.read_unsigned()

    def read_op(self, scope: _Scope, depth: int) -> Operation:
        op_name, parts = self.read_entry(self.tables.op_names), self.read_byte()
        location = encodings.read_location(self)
        name, attributes = self.read_name_and_attributes(op_name, parts)
        types = self.read_list(self.read_type) if parts & OpPart.RESULTS else ()
        operands = self.read_list(lambda: self.read_operand(scope)) if parts & OpPart.OPERANDS else ()
        if parts & OpPart.SUCCESSORS:
            raise UnsupportedError(f"{name} at {location}: a region of several blocks is not supported")
        if parts & OpPart.USE_LIST_ORDERS:
            self.skip_use_list_orders(len(types))
        regions = self.read_regions(scope, depth + 1) if parts & OpPart.REGIONS else ()
        op = Operation(name, operands, types, attributes, regions, location)
        if name == "stablehlo.constant" and not (len(types) == 1 and isinstance(op["value"], np.ndarray | Verbatim)):
            raise op.make_error("a constant needs one result and a dense value")
        self.define_values(scope, op.results)
        return op

    def read_name_and_attributes(self, op_name: OpName, parts: int) -> tuple[str, dict[str, Any]]:
        """An op with unknown properties retains its VHLO name, so it is reported as unsupported if it stays live."""
        attributes = dict(self.read_attribute(dict)) if parts & OpPart.ATTRIBUTES else {}
        properties = self.read_entry(self.tables.properties) if parts & OpPart.PROPERTIES else None
        if op_name.dialect != "vhlo" or (properties and op_name.name not in vhlo.PROPERTIES):
            return ".".join(op_name), attributes
        if properties:
            fields = Decoder(self.tables, properties)
            attributes |= {key: fields.read_attribute() for key in vhlo.PROPERTIES[op_name.name]}
        try:
            return vhlo.convert_op(op_name.name, attributes)
        except ValueError as error:
            raise self.make_error(f"vhlo.{op_name.name}: {error}") from None

    def read_regions(self, scope: _Scope, depth: int) -> list[Region]:
        region_count, is_isolated = self.read_flagged()
        has_section = is_isolated and self.tables.version >= Version.REGION_SECTIONS
        parser = _Parser(self.tables, self.read_section()[1]) if has_section else self
        return [parser.read_region([] if is_isolated else scope.values, depth) for _ in range(region_count)]

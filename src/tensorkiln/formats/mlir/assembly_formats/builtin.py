"""Custom assembly formats of MLIR's core dialects: builtin, func, arith, cf and tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.formats.mlir.attribute_printer import format_name
from tensorkiln.formats.mlir.attributes import Integer, Numbers, Verbatim
from tensorkiln.formats.mlir.op_parser import Argument, OperationState, OpParser
from tensorkiln.formats.mlir.op_printer import OpPrinter
from tensorkiln.ir import Operation, Region, Value
from tensorkiln.ir.types import BOOL, F64, I64, Function, Scalar, Tensor, Type, get_scalar_type, get_tensor_type

Reader = Callable[[OpParser, OperationState], None]
Writer = Callable[[OpPrinter, Operation], str | None]

_FUNCTION_HEADER_ATTRIBUTES = ("sym_name", "sym_visibility", "function_type", "arg_attrs", "res_attrs")
_PREDICATES = {
    "arith.cmpi": ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"),
    "arith.cmpf": ("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord",
                   "ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
}  # fmt: skip


def read_module(p: OpParser, op: OperationState) -> None:
    if p.is_at("@"):
        op.attributes["sym_name"] = p.parse_symbol().name
    if p.accept_word("attributes"):
        op.attributes.update(p.parse_dictionary())
    op.regions = [p.parse_region(isolated=True)]


def write_module(p: OpPrinter, op: Operation) -> str:
    name = op.attributes.get("sym_name")
    symbol = f" @{format_name(name)}" if isinstance(name, str) else ""
    attributes = p.format_attributes(op.attributes, ["sym_name"] if symbol else [], " attributes")
    return f"module{symbol}{attributes} {p.format_region(op.regions[0], arguments=bool(op.body.arguments))}"


def read_function(p: OpParser, op: OperationState) -> None:
    arguments: list[Argument] = []

    def read_result() -> tuple[Type, dict[str, Any]]:
        return p.parse_type(), p.parse_dictionary() if p.is_at("{") else {}

    def read_argument() -> tuple[Type, dict[str, Any]]:
        name = p.parse_value_name() if p.is_at("%") else ""
        p.expect(":" if name else "")
        type, attributes = read_result()
        p.skip_location()
        arguments.extend([(name, Value(type))] if name else [])
        return type, attributes

    if not p.is_at("@") and (visibility := p.parse_name()) != "public":
        op.attributes["sym_visibility"] = visibility
    op.attributes["sym_name"] = p.parse_symbol().name
    inputs, results = p.parse_enclosed("()", read_argument), []
    if p.accept("->"):
        results = p.parse_enclosed("()", read_result) if p.is_at("(") else [(p.parse_type(), {})]
    op.attributes["function_type"] = Function(*(tuple(type for type, _ in entries) for entries in (inputs, results)))
    for name, entries in (("arg_attrs", inputs), ("res_attrs", results)):
        if any(attributes for _, attributes in entries):
            op.attributes[name] = tuple(attributes for _, attributes in entries)
    if p.accept_word("attributes"):
        op.attributes.update(p.parse_dictionary())
    op.regions = [p.parse_region(arguments, isolated=True) if p.is_at("{") and not p.is_at("{-#") else Region()]


def write_function(p: OpPrinter, op: Operation) -> str:
    def format_with_attributes(items: Sequence[str], name: str) -> str:
        entries = op.attributes.get(name, ())
        return ", ".join(
            item + p.format_attributes(entries[i] if i < len(entries) else {}) for i, item in enumerate(items)
        )

    type, blocks = op["function_type"], op.regions[0].blocks
    inputs = [f"{p.names[x]}: {x.type}" for x in blocks[0].arguments] if blocks else list(map(str, type.inputs))
    results = format_with_attributes(list(map(str, type.results)), "res_attrs")
    if results and (results != str(type.results[0]) or isinstance(type.results[0], Function)):
        results = f"({results})"
    visibility = "" if op["sym_visibility"] == "public" else f" {op['sym_visibility']}"
    header = f"func.func{visibility} @{format_name(op['sym_name'])}({format_with_attributes(inputs, 'arg_attrs')})"
    header += (results and f" -> {results}") + p.format_attributes(
        op.attributes, _FUNCTION_HEADER_ATTRIBUTES, " attributes"
    )
    return f"{header} {p.format_region(op.regions[0], arguments=False)}" if blocks else header


def read_terminator(p: OpParser, op: OperationState) -> None:
    """Parses `%a, %b : types`. The position of the attribute dictionary varies by dialect."""
    p.parse_attributes(op)
    op.operands = p.parse_operands()
    p.parse_attributes(op)
    if op.operands:
        p.expect(":")
        p.check_types(op.operands, p.parse_types())
        p.parse_attributes(op)


def write_terminator(p: OpPrinter, op: Operation) -> str | None:
    if op.attributes or op.results or op.regions or op.next:
        return None
    return _get_printed_name(op) + (
        f" {p.format_values(op.operands)} : {p.format_types(op.operands)}" if op.operands else ""
    )


def _get_printed_name(op: Operation) -> str:
    return op.name.removeprefix("func.") if op.parent and op.parent.name == "func.func" else op.name


def make_call_reader(attribute: str) -> Reader:
    def read_call(p: OpParser, op: OperationState) -> None:
        op.attributes[attribute] = p.parse_symbol()
        op.operands = p.parse_enclosed("()", p.parse_operand)
        p.parse_attributes(op)
        p.parse_signature(op)

    return read_call


def write_call(p: OpPrinter, op: Operation) -> str:
    callee = f"@{format_name(op['callee'].name)}({p.format_values(op.operands)})"
    return (
        f"{_get_printed_name(op)} {callee}{p.format_attributes(op.attributes, ['callee'])} : {p.format_signature(op)}"
    )


def read_function_constant(p: OpParser, op: OperationState) -> None:
    p.parse_attributes(op)
    op.attributes["value"] = p.parse_symbol()
    p.expect(":")
    op.types = [p.parse_type()]


def read_constant(p: OpParser, op: OperationState) -> None:
    if p.is_at("("):
        return p.parse_generic(op)
    p.parse_attributes(op)
    p.last_type = None
    op.attributes["value"] = value = p.parse_attribute()
    op.types = [p.last_type or (BOOL if isinstance(value, bool) else I64 if isinstance(value, int) else F64)]
    return None


def write_constant(p: OpPrinter, op: Operation) -> str | None:
    value, type = op.attributes.get("value"), op.results[0].type
    if not isinstance(value, np.ndarray) or value.dtype.kind in "OSU" or op.operands:
        return None
    if isinstance(type, Scalar) and not value.ndim and type is get_scalar_type(value.dtype) and type.kind != "c":
        text = p.format_attribute(value[()])
    elif type == get_tensor_type(value):
        text = p.format_attribute(value)
    else:
        return None
    return f"{op.name}{p.format_attributes(op.attributes, ['value'])} {text}"


def read_arithmetic(p: OpParser, op: OperationState) -> None:
    """Parses `%a, %b : type`, preceded by a predicate for a comparison and followed by `to type` for a cast."""
    if predicates := _PREDICATES.get(op.name):
        start, predicate = p.position, p.parse_name_or_string()
        if predicate not in predicates:
            raise p.make_error(f"expected one of {', '.join(predicates)}", start)
        op.attributes["predicate"] = Integer(predicates.index(predicate)).with_format("{} : i64")
        p.expect(",")
    op.operands = p.parse_operands()
    for flags, attribute in (("fastmath", "fastmath"), ("overflow", "overflowFlags")):
        if p.accept_word(flags):
            op.attributes[attribute] = Verbatim(f"#arith.{flags}{p.parse_verbatim()}")
    p.parse_attributes(op)
    p.expect(":")
    type = p.parse_types()[-1]
    typed = op.operands[1:] if op.name == "arith.select" else op.operands
    p.check_types(typed, [type] * len(typed))
    if predicates:
        type = Tensor(type.shape, BOOL) if isinstance(type, Tensor) else BOOL
    op.types = [p.parse_type() if p.accept_word("to") else type]


def read_conversion_cast(p: OpParser, op: OperationState) -> None:
    op.operands = p.parse_typed_operands()
    p.expect("to")
    op.types = p.parse_types()
    p.parse_attributes(op)


def read_branch(p: OpParser, op: OperationState) -> None:
    groups = []

    def read_successor() -> str:
        label = p.parse_label()
        groups.append(
            [value for values in p.parse_enclosed("()", p.parse_typed_operands) for value in values]
            if p.is_at("(")
            else []
        )
        return label

    if is_conditional := op.name == "cf.cond_br":
        groups.append([p.parse_operand()])
        p.expect(",")
    p.record_branch(op, p.parse_separated(read_successor))
    op.operands = [value for group in groups for value in group]
    if is_conditional:
        op.attributes["operandSegmentSizes"] = make_segment_sizes(groups)
    p.parse_attributes(op)


def make_segment_sizes(groups: Sequence[Sequence[Value]]) -> Numbers:
    return Numbers(map(len, groups)).with_format("array<i32: {}>")


READERS: dict[str, Reader] = {
    "builtin.module": read_module,
    "builtin.unrealized_conversion_cast": read_conversion_cast,
    "func.func": read_function,
    "func.return": read_terminator,
    "func.call": make_call_reader("callee"),
    "func.constant": read_function_constant,
    "arith": read_arithmetic,
    "arith.constant": read_constant,
    "math": read_arithmetic,
    "tensor.cast": read_arithmetic,
    "cf.br": read_branch,
    "cf.cond_br": read_branch,
}
WRITERS: dict[str, Writer] = {
    "builtin.module": write_module,
    "func.func": write_function,
    "func.return": write_terminator,
    "func.call": write_call,
    "arith.constant": write_constant,
}

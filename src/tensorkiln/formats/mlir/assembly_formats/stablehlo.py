"""Custom assembly formats of StableHLO and CHLO.

Most ops use `%a, %b, keyword = value {attributes} : types`, with the keywords listed in `_CLAUSES`.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.dialects.stablehlo.shapes import COMPONENT_TYPES
from tensorkiln.formats.mlir import hlo_attributes
from tensorkiln.formats.mlir.assembly_formats import builtin
from tensorkiln.formats.mlir.assembly_formats.builtin import Reader, Writer
from tensorkiln.formats.mlir.attribute_printer import print_attribute
from tensorkiln.formats.mlir.op_parser import Argument, OperationState, OpParser
from tensorkiln.formats.mlir.op_printer import OpPrinter
from tensorkiln.ir import Block, Operation, Region, Symbol, Trait, Value
from tensorkiln.ir.types import Opaque, Tensor, Type


class Clause(NamedTuple):
    """`keyword = value`, or just the value where the keyword is empty."""

    keyword: str
    attributes: tuple[str, ...]
    read: Callable[[OpParser], Sequence[Any]]
    write: Callable[..., str]


def _format_list(items: Sequence[Any]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _make_value_clause(keyword: str, attribute: str) -> Clause:
    def read_value(p: OpParser) -> Any:
        if p.is_at("["):
            return p.parse_attribute()
        return p.accept_word("true") or (False if p.accept_word("false") else p.parse_integer())

    return Clause(
        keyword,
        (attribute,),
        lambda p: [read_value(p)],
        lambda v: _format_list(v) if isinstance(v, tuple | list) else str(v).lower(),
    )


def _make_enum_clause(keyword: str, attribute: str) -> Clause:
    return Clause(keyword, (attribute,), lambda p: [p.parse_name()], str)


def _make_dimension_pair_clause(role: str) -> Clause:
    def read_pair(p: OpParser) -> Sequence[Any]:
        lhs = p.parse_enclosed("[]", p.parse_integer)
        p.expect("x")
        return lhs, p.parse_enclosed("[]", p.parse_integer)

    names = f"lhs_{role}_dimensions", f"rhs_{role}_dimensions"
    return Clause(f"{role}_dims", names, read_pair, lambda lhs, rhs: f"{_format_list(lhs)} x {_format_list(rhs)}")


_FORMAT = Clause(
    "format",
    ("exponent_bits", "mantissa_bits"),
    lambda p: [
        int(bits) for bits in p.expect_pattern(re.compile(r"e[0-9]{1,9}m[0-9]{1,9}"), "a format")[1:].split("m")
    ],
    "e{}m{}".format,
)
_PRECISION = Clause("precision", ("precision_config",), lambda p: [p.parse_enclosed("[]", p.parse_name)], _format_list)
_ALGORITHM = Clause(
    "algorithm",
    ("algorithm",),
    lambda p: [p.parse_fields("#stablehlo.dot_algorithm")],
    lambda fields: print_attribute(fields).removeprefix("#stablehlo.dot_algorithm"),
)
_CLAUSES = {
    "stablehlo.broadcast": [_make_value_clause("sizes", "broadcast_sizes")],
    "stablehlo.broadcast_in_dim": [_make_value_clause("dims", "broadcast_dimensions")],
    "stablehlo.cholesky": [_make_value_clause("lower", "lower")],
    "stablehlo.compare": [_make_enum_clause("", "compare_type")],
    "stablehlo.concatenate": [_make_value_clause("dim", "dimension")],
    "stablehlo.dot": [_PRECISION],
    "stablehlo.dot_general": [_make_dimension_pair_clause("batching"), _make_dimension_pair_clause("contracting"),
                              _PRECISION, _ALGORITHM],
    "stablehlo.dynamic_broadcast_in_dim": [_make_value_clause("dims", "broadcast_dimensions")],
    "stablehlo.dynamic_iota": [_make_value_clause("dim", "iota_dimension")],
    "stablehlo.dynamic_slice": [_make_value_clause("sizes", "slice_sizes")],
    "stablehlo.fft": [_make_enum_clause("type", "fft_type"), _make_value_clause("length", "fft_length")],
    "stablehlo.get_dimension_size": [_make_value_clause("dim", "dimension")],
    "stablehlo.iota": [_make_value_clause("dim", "iota_dimension")],
    "stablehlo.pad": [_make_value_clause("low", "edge_padding_low"), _make_value_clause("high", "edge_padding_high"),
                      _make_value_clause("interior", "interior_padding")],
    "stablehlo.reduce_precision": [_FORMAT],
    "stablehlo.rng": [_make_enum_clause("distribution", "rng_distribution")],
    "stablehlo.rng_bit_generator": [_make_enum_clause("algorithm", "rng_algorithm")],
    "stablehlo.reverse": [_make_value_clause("dims", "dimensions")],
    "stablehlo.set_dimension_size": [_make_value_clause("dim", "dimension")],
    "stablehlo.transpose": [_make_value_clause("dims", "permutation")],
    "chlo.top_k": [_make_value_clause("k", "k"), _make_value_clause("is_stable", "is_stable")],
}  # fmt: skip
_WINDOW = {"stride": "window_strides", "pad": "padding", "lhs_dilate": "lhs_dilation", "rhs_dilate": "rhs_dilation",
           "reverse": "window_reversal"}  # fmt: skip
_KEYWORD = re.compile(r"(\w+)\s*=")
_WRITTEN_WITH_SIGNATURE = ("broadcast_in_dim", "concatenate", "dot_general", "dynamic_slice", "dynamic_update_slice",
                           "fft", "pad", "reshape", "transpose", "bitcast_convert", "compare", "clamp", "select",
                           "is_finite", "complex")  # fmt: skip


def read_common(p: OpParser, op: OperationState) -> None:
    if op.name == "stablehlo.compare":
        op.attributes["comparison_direction"] = p.parse_name()
        p.expect(",")
    is_enclosed = p.accept("(")
    op.operands = p.parse_operands()
    clauses = {clause.keyword: clause for clause in _CLAUSES.get(op.name, ())}
    while clauses and not p.is_at((":", "{", ")")):
        start, keyword = p.position, p.match(_KEYWORD)
        if (clause := clauses.pop(keyword[1] if keyword else "", None)) is None:
            raise p.make_error(f"{op.name} has no such clause", start)
        op.attributes.update(zip(clause.attributes, clause.read(p), strict=True))
        p.accept(",")
    p.expect(")" if is_enclosed else "")
    p.parse_attributes(op)
    _read_types(p, op)


def _read_types(p: OpParser, op: OperationState) -> None:
    """Parses a function type, or a short format that lists each distinct type once."""
    start = p.position
    p.expect(":")
    if p.is_at("("):
        p.position = start
        return p.parse_signature(op)
    inputs = p.parse_types()
    op.types = inputs[-1:]
    if p.accept("->"):
        op.types = p.parse_result_types() if p.is_at("(") else p.parse_types()
    elif op.name == "stablehlo.optimization_barrier":
        op.types = inputs
    elif op.name == "stablehlo.select":
        inputs += inputs[-1:]
    elif op.name == "stablehlo.tuple" and isinstance(inputs[0], Opaque):
        inputs = list(inputs[0].parameters)
    elif op.name == "stablehlo.complex" and isinstance(inputs[0], Tensor):
        inputs = [Tensor(inputs[0].shape, COMPONENT_TYPES.get(inputs[0].element, inputs[0].element))] * 2
    else:
        inputs *= len(op.operands)
    return p.check_types(op.operands, inputs, start)


def write_common(p: OpPrinter, op: Operation) -> str | None:
    short_name = op.name.removeprefix("stablehlo.")
    has_custom_format = Trait.ELEMENTWISE in op.definition.traits or short_name in (
        *_WRITTEN_WITH_SIGNATURE,
        "iota",
        "reverse",
    )
    if not has_custom_format or op.regions or len(op.results) != 1:
        return None
    parts, printed_keys = (
        [p.format_values(op.operands)] if op.operands else [],
        {"comparison_direction", "dot_dimension_numbers"},
    )
    if short_name == "compare":
        parts.insert(0, op["comparison_direction"])
    for clause in _CLAUSES.get(op.name, ()):
        values = [op.attributes.get(name, op.definition.attributes.get(name)) for name in clause.attributes]
        is_empty = values == [(), ()] and clause.keyword == "batching_dims"
        if not is_empty and all(value is not None for value in values):
            parts.append((clause.keyword and f"{clause.keyword} = ") + clause.write(*values))
        printed_keys.update(clause.attributes)
    is_uniform = short_name not in _WRITTEN_WITH_SIGNATURE and all(x.type == op.result.type for x in op.operands)
    types = op.result.type if is_uniform else p.format_signature(op)
    return f"{op.name} {', '.join(parts)}{p.format_attributes(p.get_typed_attributes(op), printed_keys)} : {types}"


def read_slice(p: OpParser, op: OperationState) -> None:
    def read_bounds() -> tuple[int, int, int]:
        return *p.parse_integer_pair(), p.parse_integer() if p.accept(":") else 1

    op.operands = [p.parse_operand()]
    ranges = p.parse_enclosed("[]", read_bounds)
    for column, name in enumerate(("start_indices", "limit_indices", "strides")):
        op.attributes[name] = [row[column] for row in ranges]
    p.parse_attributes(op)
    p.parse_signature(op)


def write_slice(p: OpPrinter, op: Operation) -> str | None:
    names = "start_indices", "limit_indices", "strides"
    if len({len(op[name]) for name in names}) > 1:
        return None
    rows = zip(*(op[name] for name in names), strict=True)
    ranges = _format_list([f"{start}:{limit}" + f":{stride}" * (stride != 1) for start, limit, stride in rows])
    return (
        f"{op.name} {p.format_values(op.operands)} {ranges}"
        f"{p.format_attributes(p.get_typed_attributes(op), names)} : {p.format_signature(op)}"
    )


def read_convolution(p: OpParser, op: OperationState) -> None:
    op.operands = p.parse_enclosed("()", p.parse_operand)
    p.expect("dim_numbers", "=")
    op.attributes.update(p.parse_convolution_layouts())
    p.expect(",", "window", "=")
    start, window = p.position, p.parse_dictionary()
    if window.keys() - _WINDOW.keys():
        raise p.make_error(f"a window has only {', '.join(_WINDOW)}", start)
    op.attributes.update({_WINDOW[key]: value for key, value in window.items()})
    p.parse_attributes(op)
    p.parse_signature(op)


def write_convolution(p: OpPrinter, op: Operation) -> str:
    provided = {key: np.asarray(op[name]).tolist() for key, name in _WINDOW.items() if op[name] is not None}
    window = ", ".join(f"{key} = {p.format_element(value)}" for key, value in provided.items())
    attributes = p.format_attributes(p.get_typed_attributes(op), ["dimension_numbers", *_WINDOW.values()])
    layouts = hlo_attributes.format_layouts(op.attributes)
    clauses = f"dim_numbers = {layouts}, window = {{{window}}}"
    return f"{op.name}({p.format_values(op.operands)}) {clauses}{attributes} : {p.format_signature(op)}"


def read_reduce(p: OpParser, op: OperationState) -> None:
    def read_pair() -> tuple[Value, Value]:
        p.expect("(")
        reduced = p.parse_operand()
        p.expect("init", ":")
        initial = p.parse_operand()
        p.expect(")")
        return reduced, initial

    start, pairs = p.position, p.parse_separated(read_pair)
    op.operands = [entry[index] for index in (0, 1) for entry in pairs]
    combiner = p.canonicalize_name(p.parse_name()) if p.accept_word("applies") else None
    p.expect("across", "dimensions", "=")
    op.attributes["dimensions"] = p.parse_enclosed("[]", p.parse_integer)
    p.parse_attributes(op)
    p.parse_signature(op)
    if combiner:
        block, location = Block([pairs[0][1].type] * 2), p.get_location(start)
        combined = block.insert(Operation(combiner, block.arguments, [pairs[0][1].type], location=location))
        block.insert(Operation("stablehlo.return", combined.results, location=location))
        op.regions = [Region(block)]
    else:
        p.expect("reducer")
        groups = [p.parse_enclosed("()", p.parse_argument) for _ in pairs]
        if any(len(group) != 2 for group in groups):
            raise p.make_error("a reducer takes its arguments in pairs")
        op.regions = [p.parse_region([group[index] for index in (0, 1) for group in groups])]


def write_reduce(p: OpPrinter, op: Operation) -> str | None:
    """Returns the short format if the body is a single commutative op, and otherwise None."""
    if len(op.operands) != 2 or len(op.regions[0].blocks) != 1:
        return None
    match list(op.body):
        case [combiner, end] if (
            Trait.COMMUTATIVE in combiner.definition.traits
            and (combiner.dialect, end.name) == ("stablehlo", "stablehlo.return")
            and (combiner.operands, combiner.results) == (tuple(op.body.arguments), end.operands)
            and combiner.result.type == op.operands[1].type
            and not combiner.attributes
        ):
            reduced, initial = (p.format_values([x]) for x in op.operands)
            axes = _format_list(op["dimensions"])
            text = f"({reduced} init: {initial}) applies {combiner.name} across dimensions = {axes}"
            return (
                f"{op.name}{text}{p.format_attributes(p.get_typed_attributes(op), ['dimensions'])} : "
                f"{p.format_signature(op)}"
            )
    return None


def read_while(p: OpParser, op: OperationState) -> None:
    def read_loop_argument() -> str:
        name = p.parse_value_name()
        p.expect("=")
        op.operands.append(p.parse_operand())
        return name

    names = p.parse_enclosed("()", read_loop_argument)
    types: list[Type] = p.parse_types() if p.accept(":") else []
    p.check_types(op.operands, types)
    op.types = types
    if p.accept_word("attributes"):
        op.attributes.update(p.parse_dictionary())
    for keyword in ("cond", "do"):
        p.expect(keyword)
        arguments: list[Argument] = [(name, Value(type)) for name, type in zip(names, types, strict=True)]
        op.regions.append(p.parse_region(arguments))


def read_composite(p: OpParser, op: OperationState) -> None:
    op.attributes["name"] = p.parse_string()
    op.operands = p.parse_operands()
    if p.is_at("("):
        op.regions = p.parse_enclosed("()", p.parse_region)
    p.parse_attributes(op)
    _read_types(p, op)


def read_tuple_element(p: OpParser, op: OperationState) -> None:
    op.operands = [p.parse_operand()]
    p.expect("[")
    op.attributes["index"] = p.parse_integer()
    p.expect("]")
    p.parse_attributes(op)
    p.parse_signature(op)


def read_custom_call(p: OpParser, op: OperationState) -> None:
    builtin.make_call_reader("call_target_name")(p, op)
    if isinstance(target := op.attributes["call_target_name"], Symbol):
        op.attributes["call_target_name"] = target.name


READERS: dict[str, Reader] = {
    "stablehlo": read_common,
    "chlo": read_common,
    "mhlo": read_common,
    "chlo.constant": builtin.read_constant,
    "stablehlo.composite": read_composite,
    "stablehlo.constant": builtin.read_constant,
    "stablehlo.convolution": read_convolution,
    "stablehlo.custom_call": read_custom_call,
    "stablehlo.get_tuple_element": read_tuple_element,
    "stablehlo.reduce": read_reduce,
    "stablehlo.return": builtin.read_terminator,
    "stablehlo.slice": read_slice,
    "stablehlo.while": read_while,
}
WRITERS: dict[str, Writer] = {
    "stablehlo": write_common,
    "stablehlo.constant": builtin.write_constant,
    "stablehlo.convolution": write_convolution,
    "stablehlo.reduce": write_reduce,
    "stablehlo.return": builtin.write_terminator,
    "stablehlo.slice": write_slice,
}

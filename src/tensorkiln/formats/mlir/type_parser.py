"""Parsing types, plus the aliases and verbatim text that types and attributes share."""

import re
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.formats.mlir.attribute_printer import print_attribute
from tensorkiln.formats.mlir.scanner import NAME, STRING, Scanner
from tensorkiln.ir.limits import MAX_RANK
from tensorkiln.ir.types import (
    SCALARS,
    Function,
    Opaque,
    PartialShape,
    Scalar,
    Tensor,
    Type,
    make_quantized_type,
    vector,
)

MAX_EXTENT = 2**63 - 1
ALIAS_GROWTH, ALIAS_ALLOWANCE = 100, 1 << 22  # limit exponential expansion of nested aliases

NUMBER = re.compile(r"-?(?:0x[0-9a-fA-F]{1,64}|[0-9]+\.[0-9]*(?:[eE][-+]?[0-9]+)?|[0-9]{1,64})")
DIALECT_NAME = re.compile(r"[!#][A-Za-z_][\w$.]*", re.ASCII)
_SCALAR_ELEMENT_TENSOR = re.compile(r"tensor<[\w?*]*+>")
_EXTENT = re.compile(r"([0-9]{1,19}|\?)\s*x")
_UNRANKED = re.compile(r"\*\s*x")
_OTHER_NUMBER = re.compile(r"[su]?i[0-9]+|f[0-9]+(E[0-9]\w*)?|tf32|none")
_RANK_1_VECTOR = re.compile(r"<([2-9]|[1-9][0-9]{1,5})x(\w+)>")
_STORAGE = re.compile(r"(s?i|ui?)(2|4|8|16|32)\b")
_BOUNDS = re.compile(r"#(mhlo|stablehlo)\.(type_extensions|bounds)")
_TOKEN = re.compile(rf"{STRING.pattern}|->|>=|{DIALECT_NAME.pattern}|[\w.]+|[^\"]")
_CLOSERS = {"<": ">", "(": ")", "[": "]", "{": "}"}
_CONTAINER_TYPES = ("tuple", "!dispatch.view", "!tf_type.resource", "!tf_type.variant")
_SCALARS_BY_NAME = {**SCALARS, **{f"s{name}": scalar for name, scalar in SCALARS.items() if scalar.kind == "i"}}


class Alias(NamedTuple):
    value: Any
    length: int  # of its text after alias expansion
    depth: int


class TypeParser(Scanner):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file)
        self.aliases: dict[str, Alias] = {}
        self.expanded_length = 0
        self.tensor_type_cache: dict[str, Type] = {}

    def parse_type(self) -> Type:
        tensor_match = _SCALAR_ELEMENT_TENSOR.match(self.text, self.position)
        if tensor_match and (cached := self.tensor_type_cache.get(tensor_match[0])):
            self.advance_to(tensor_match.end())
            return cached
        self.increase_depth()
        type = self.parse_function_type() if self.is_at("(") else self.parse_named_type()
        self.depth -= 1
        if tensor_match:
            self.tensor_type_cache[tensor_match[0]] = type
        return type

    def parse_types(self) -> list[Type]:
        return self.parse_separated(self.parse_type)

    def parse_result_types(self) -> list[Type]:
        return self.parse_enclosed("()", self.parse_type) if self.is_at("(") else [self.parse_type()]

    def parse_function_type(self) -> Function:
        inputs = self.parse_enclosed("()", self.parse_type)
        self.expect("->")
        return Function(tuple(inputs), tuple(self.parse_result_types()))

    def parse_named_type(self) -> Type:
        start = self.position
        name = self.expect_pattern(DIALECT_NAME if self.is_at("!") else NAME, "a type")
        if name in _SCALARS_BY_NAME:
            return _SCALARS_BY_NAME[name]
        if name == "tensor":
            return self.parse_tensor_type()
        if name == "!quant.uniform":
            return self.parse_quantized_type()
        if name in _CONTAINER_TYPES and self.is_at("<"):
            return (
                Opaque(name, parameters)
                if (parameters := tuple(self.parse_enclosed("<>", self.parse_type)))
                else Opaque(f"{name}<>")
            )
        if name == "complex":
            type_name = f"complex<{', '.join(map(str, self.parse_enclosed('<>', self.parse_type)))}>"
            return SCALARS.get(type_name) or Opaque(type_name)
        if name[0] == "!" and "." not in name and not self.is_at("<"):
            aliased: Type = self.resolve_alias(name, start)
            return aliased
        if name[0] != "!" and name not in ("vector", "memref"):
            if not _OTHER_NUMBER.fullmatch(name):
                raise self.make_error("expected a type", start)
            return Opaque(name)
        body = self.parse_verbatim() if self.is_at("<") else ""
        if name == "vector" and (vector_match := _RANK_1_VECTOR.fullmatch(body)) and vector_match[2] in SCALARS:
            return vector(int(vector_match[1]), SCALARS[vector_match[2]])
        return Opaque(name + body)

    def parse_tensor_type(self) -> Type:
        self.expect("<")
        shape = None if self.match(_UNRANKED) else self.parse_extents(_EXTENT)
        type = Tensor(shape, self.parse_type())
        if self.accept(","):
            if not self.match(_BOUNDS):
                raise self.make_error("tensor encodings are not supported")
            self.parse_verbatim()  # the upper bounds are discarded; the type is valid without them
        self.expect(">")
        return type

    def parse_extents(self, extent: re.Pattern[str]) -> PartialShape:
        shape: list[int | None] = []
        while match := self.match(extent):
            shape.append(None if match[1] == "?" else int(match[1]))
            if len(shape) > MAX_RANK or (shape[-1] or 0) > MAX_EXTENT:
                raise self.make_error(f"a shape is limited to {MAX_RANK} extents of 63 bits", match.start())
        return tuple(shape)

    def parse_quantized_type(self) -> Type:
        start = self.position
        self.expect("<")
        if not (storage_match := self.match(_STORAGE)):
            self.position = start
            return Opaque("!quant.uniform" + self.parse_verbatim())
        storage = SCALARS[("ui" if storage_match[1][0] == "u" else "i") + storage_match[2]]
        details: dict[str, Any] = {}
        if (
            self.is_at("<")
            and (bounds := self.parse_enclosed("<>", self.parse_integer_pair))
            and bounds[0] != storage.limits
        ):
            details["bounds"] = bounds[0]
        self.expect(":")
        details["expressed"] = expressed = self.parse_type()
        if not (isinstance(expressed, Scalar) and expressed.is_float):
            raise self.make_error(f"the expressed type of a quantized type must be a float, got {expressed}", start)
        if self.accept(":"):
            if self.is_at("{"):
                details["blocks"] = tuple(self.parse_enclosed("{}", self.parse_integer_pair))
            else:
                details["axis"] = self.parse_integer()
        self.expect(",")
        parameters = self.parse_scales()
        self.expect(">")
        try:
            scales, zero_points = np.moveaxis(np.array(parameters, np.float64), -1, 0)
        except ValueError:
            raise self.make_error("the scales must form a rectangular array", start) from None
        if "blocks" not in details and scales.ndim != ("axis" in details):
            raise self.make_error("expected one scale, or an axis and a list of scales", start)
        if np.any(abs(zero_points) > 2**32) or not np.all(np.isfinite(scales)):
            raise self.make_error("a scale or a zero point is out of range", start)
        return make_quantized_type(storage, scales, zero_points, **details)

    def parse_integer_pair(self) -> tuple[int, int]:
        first = self.parse_integer()
        self.expect(":")
        return first, self.parse_integer()

    def parse_scales(self) -> Any:
        """Parses a (scale, zero point) pair, or nested lists of them."""
        if self.is_at("{"):
            return self.parse_enclosed("{}", self.parse_scales)
        literal = self.expect_pattern(NUMBER, "a scale")
        scale = np.uint64(int(literal, 16) % 2**64).view(np.float64) if "x" in literal else float(literal)
        return scale, self.parse_integer() if self.accept(":") else 0

    def resolve_alias(self, name: str, position: int) -> Any:
        if (alias := self.aliases.get(name)) is None:
            raise self.make_error(f"{name} is not defined", position)
        self.increase_depth(alias.depth)
        self.depth -= alias.depth
        self.expanded_length += alias.length
        if self.expanded_length > ALIAS_GROWTH * len(self.text) + ALIAS_ALLOWANCE:
            raise self.make_error("alias expansion exceeds the size limit", position)
        return alias.value

    def parse_verbatim(self, expand: bool = True) -> str:
        """Returns balanced bracketed text as one line. With `expand`, aliases are replaced by their values."""
        tokens: list[str] = []
        closers: list[str] = []
        if not self.is_at(tuple(_CLOSERS)):
            raise self.make_error("expected a bracket")
        while match := self.match(_TOKEN):
            token = match[0]
            if token in _CLOSERS:
                closers.append(_CLOSERS[token])
            elif token in _CLOSERS.values() and token != closers.pop():
                raise self.make_error(f"unbalanced '{token}'", match.start())
            elif expand and token in self.aliases:
                token = print_attribute(self.resolve_alias(token, match.start()))
            if not closers:
                return "".join(tokens) + token
            tokens.append(token + " " * (self.position > match.end()))
        raise self.make_error(f"expected '{closers[-1]}'")

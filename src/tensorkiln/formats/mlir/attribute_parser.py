"""Parsing attributes and locations."""

import functools
import re
from typing import Any, cast

import numpy as np

from tensorkiln.formats.mlir import dense
from tensorkiln.formats.mlir.attribute_printer import TF_STRING, format_name, quote_string
from tensorkiln.formats.mlir.attributes import (
    UNIT,
    Extents,
    Fields,
    Float,
    FunctionReference,
    Integer,
    Keyword,
    Numbers,
    Verbatim,
)
from tensorkiln.formats.mlir.scanner import NAME, STRING
from tensorkiln.formats.mlir.type_parser import DIALECT_NAME, NUMBER, Alias, TypeParser
from tensorkiln.ir import UNKNOWN, Location, Symbol, fuse_locations
from tensorkiln.ir.types import F64, I64, Scalar, Shape, Tensor, Type, Vector, get_storage_type, get_tensor_type

RESOURCES = "{-#"
_WORDS = {"true": True, "false": False, "unit": UNIT}
_VERBATIM_KEYWORDS = ("affine_map", "affine_set", "strided", "sparse", "distinct")
_ENUM_CASE = re.compile(r"<\s*(\w+)\s+(\w+)\s*>", re.ASCII)
_SHAPE_EXTENT = re.compile(r"([0-9]{1,19}|\?)\s*x?")
_STRUCTURE = re.compile(r"<\s*(\w+\s*=|>)")
_COMMENT = re.compile(r"//[^\r\n]*")
_HEX_ELEMENTS = re.compile(r'"0x[^"\\]*+"\s*>\s*:\s*(?![^>]*!tf_type)')
LAYOUT_LETTERS = {"input_layout": "bf", "kernel_layout": "oi", "output_layout": "bf"}
_AXIS_LABEL = re.compile(r"[bfio]|[0-9]{1,2}")


class AttributeParser(TypeParser):
    last_type: Type | None = None  # the type suffix of the last parsed attribute

    def parse_type_suffix(self) -> Type | None:
        self.last_type = self.parse_type() if self.accept(":") else None
        return self.last_type

    def parse_attribute(self) -> Any:
        start = self.position
        if self.is_at('"'):
            text = self.parse_string()
            return Verbatim(f"{quote_string(text)} : {type}") if (type := self.parse_type_suffix()) else text
        if self.is_at("["):
            return tuple(self.parse_enclosed("[]", self.parse_attribute))
        if self.is_at("{"):
            return self.parse_dictionary()
        if self.is_at("@"):
            return self.parse_symbol_path()
        if self.is_at("#"):
            return self.parse_dialect_attribute()
        if match := self.match(NUMBER):
            return self.convert_number(match[0], self.parse_type_suffix(), start)
        word = match[0] if (match := self.match(NAME)) else ""
        if word in _WORDS:
            return _WORDS[word]
        if word in _VERBATIM_KEYWORDS:
            return self.parse_verbatim_attribute(word)
        if word == "dense":
            return self.parse_dense_elements(start)
        if word == "dense_resource":
            return self.parse_resource_elements(start)
        if word == "array":
            return self.parse_dense_array()
        self.position = start
        if word == "loc":
            return self.parse_location()
        if not word and not self.is_at(("(", "!")):
            raise self.make_error("expected an attribute")
        return self.parse_type()

    def parse_dictionary(self) -> dict[str, Any]:
        start = self.position
        entries = self.parse_enclosed("{}", self.parse_entry)
        if len(attributes := dict(entries)) < len(entries):
            raise self.make_error("an attribute is given twice", start)
        return attributes

    def parse_entry(self) -> tuple[str, Any]:
        return self.parse_name_or_string(), self.parse_attribute() if self.accept("=") else UNIT

    def parse_symbol(self) -> Symbol:
        self.expect("@")
        return Symbol(self.parse_name_or_string())

    def parse_symbol_path(self) -> Symbol | Verbatim:
        path = [self.parse_symbol()]
        while self.accept("::"):
            path.append(self.parse_symbol())
        return path[0] if len(path) == 1 else Verbatim("::".join(f"@{format_name(s.name)}" for s in path))

    def convert_number(self, literal: str, type: Type | None, position: int) -> Any:
        if type is None and "." not in literal:
            return int(self.convert_number(literal, I64, position))
        type = type or F64
        if not isinstance(type, Scalar):
            return Verbatim(f"{literal} : {type}")
        if type.kind == "c":
            raise self.make_error("expected an integer or float type", position)
        try:
            value = dense.from_text(literal, (), type).item()
        except ValueError:
            raise self.make_error(f"{literal[:20]} is not a valid {type}", position) from None
        return (
            value
            if isinstance(value, bool)
            else (Float if type.is_float else Integer)(value).with_format(f"{{}} : {type}")
        )

    def parse_dense_array(self) -> Numbers:
        self.expect("<")
        start, type = self.position, self.parse_type()
        if not isinstance(type, Scalar) or type.kind == "c":
            raise self.make_error("expected an integer or float type", start)
        literal = self.parse_literal() if self.accept(":") else ""
        self.expect(">")
        count = literal.count(",") + 1 if literal else 0
        try:
            return Numbers(dense.from_text(f"[{literal}]", (count,), type).tolist()).with_format(f"array<{type}: {{}}>")
        except ValueError as error:
            raise self.make_error(str(error), start) from None

    def parse_literal(self) -> str:
        """Consumes and returns the text up to the next `>`, without comments."""
        end = self.text.find(">", self.position)
        if end < 0:
            raise self.make_error("expected '>'", len(self.text))
        literal, self.position = self.text[self.position : end], end
        return _COMMENT.sub("", literal).strip()

    def parse_dense_elements(self, start: int) -> Any:
        self.expect("<")
        content: Any
        if _HEX_ELEMENTS.match(self.text, self.position):
            content = self.parse_hex_string()
        elif re.compile(r'[\s\[]*"').match(self.text, self.position):
            content = [self.parse_nested_strings()]
        else:
            content = self.parse_literal()
        self.expect(">")
        type, shape, element = self.parse_elements_type()
        try:
            if isinstance(content, list):
                return _make_string_array(content[0], shape)
            if element is not None:
                return (dense.from_text if isinstance(content, str) else dense.from_bytes)(content, shape, element)
            if type.element == TF_STRING and not content:
                return np.empty(0, object).reshape(shape)
        except ValueError as error:
            raise self.make_error(str(error)[:100], start) from None
        text = " ".join(content.split()) if isinstance(content, str) else f'"0x{content.hex().upper()}"'
        return Verbatim(f"dense<{text}> : {type}")

    def parse_nested_strings(self) -> Any:
        return self.parse_enclosed("[]", self.parse_nested_strings) if self.is_at("[") else self.parse_raw_string()

    def parse_elements_type(self) -> tuple[Tensor | Vector, Shape, Scalar | None]:
        start, type = self.position, self.parse_type_suffix()
        if isinstance(type, Vector):
            return type, (type.lanes,), type.element
        if not (isinstance(type, Tensor) and type.is_static):
            raise self.make_error("expected a tensor type with a static shape", start)
        return type, cast(Shape, type.shape), get_storage_type(type.element)

    def parse_resource_elements(self, start: int) -> Any:
        self.expect("<")
        name = self.parse_name_or_string()
        self.expect(">")
        type, shape, element = self.parse_elements_type()
        if element is None or name not in self.resources:
            return Verbatim(f"dense_resource<{format_name(name)}> : {type}")
        try:
            return dense.from_bytes(memoryview(self.resources[name])[4:], shape, element)  # after the alignment
        except ValueError as error:
            raise self.make_error(str(error), start) from None

    @functools.cached_property
    def resources(self) -> dict[str, bytes]:
        """The blobs of the resource section at the end of the file, by name."""
        if (start := self.text.rfind(RESOURCES)) < 0:
            return {}
        saved_position, self.position = self.position, start
        blobs = self.parse_resource_section()
        self.position = saved_position
        return blobs

    def parse_resource_section(self) -> dict[str, bytes]:
        blobs: dict[str, bytes] = {}

        def parse_resource() -> None:
            name = self.parse_name_or_string()
            self.expect(":")
            if self.is_at("{"):
                self.parse_enclosed("{}", parse_resource)
            elif self.is_at('"0x'):
                blobs[name] = self.parse_hex_string()
            elif not self.match(STRING):
                self.parse_name()

        self.expect(RESOURCES)
        if not self.is_at("#-}"):
            self.parse_separated(parse_resource)
        self.expect("#-}")
        return blobs

    def parse_dialect_attribute(self) -> Any:
        start, name = self.position, self.expect_pattern(DIALECT_NAME, "an attribute")
        name = re.sub(r"^#mhlo\b", "#stablehlo", name)
        if "." not in name and not self.is_at("<"):
            value = self.resolve_alias(name, start)
            self.last_type = get_tensor_type(value) if isinstance(value, np.ndarray) and value.dtype != object else None
            return value
        if match := self.match(_ENUM_CASE):
            return Keyword(match[2]).with_format(f"{name}<{match[1]} {{}}>")
        if name == "#tf_type.shape":
            self.expect("<")
            shape = None if self.accept("*") else Extents(self.parse_extents(_SHAPE_EXTENT))
            self.expect(">")
            return shape
        if name == "#tf_type.func":
            match self.parse_enclosed("<>", self.parse_attribute):
                case [Symbol(function), dict(attributes)]:
                    return FunctionReference(function, attributes)
            raise self.make_error("expected a function and its attributes", start)
        if name == "#tfl" and self.accept("<const_bytes"):
            self.expect(":")
            data = self.parse_hex_string() if self.is_at('"0x') else self.parse_raw_string()
            self.expect(">")
            return data
        if name == "#stablehlo.conv" and self.accept("<raw"):
            raw = dict(self.parse_separated(self.parse_entry))
            self.expect(">")
            return Fields(raw).with_format(name + "<raw {}>")
        if name == "#stablehlo.conv":
            body = self.position
            self.expect("<")
            layouts, self.position = self.parse_convolution_layouts(), body
            return Fields(layouts).with_format(name + self.parse_verbatim())
        if name.startswith("#stablehlo.") and _STRUCTURE.match(self.text, self.position):
            return self.parse_fields(name)
        return self.parse_verbatim_attribute(name)

    def parse_fields(self, name: str) -> Fields:
        return Fields(self.parse_enclosed("<>", self.parse_entry)).with_format(name + "<{}>")

    def parse_verbatim_attribute(self, text: str) -> Verbatim:
        for bracket in "[<" if text == "distinct" else "<":
            text += self.parse_verbatim() if self.is_at(bracket) else ""
        return Verbatim(f"{text} : {type}" if (type := self.parse_type_suffix()) else text)

    def parse_convolution_layouts(self) -> dict[str, Shape]:
        """`[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]`"""
        layouts = {}
        for (name, letters), separator in zip(LAYOUT_LETTERS.items(), ("x", "->", ""), strict=True):
            start = self.position
            labels = self.parse_enclosed("[]", lambda: self.expect_pattern(_AXIS_LABEL, "an axis"))
            expected = [*letters, *map(str, range(len(labels) - 2))]
            if sorted(labels) != sorted(expected):
                raise self.make_error(f"expected the axes {', '.join(expected)}", start)
            layouts[name] = tuple(map(labels.index, expected))
            self.expect(separator)
        return layouts

    def parse_alias_definition(self) -> None:
        name = self.expect_pattern(DIALECT_NAME, "an alias")
        self.expect("=")
        start, expanded, self.max_depth = self.position, self.expanded_length, 0
        value = self.parse_type() if name[0] == "!" else self.parse_attribute()
        if isinstance(value, Location):  # these are flattened, and shared by many ops
            self.expanded_length = expanded
            self.aliases[name] = Alias(value, len(value.parts), 0)
        else:
            self.aliases[name] = Alias(value, self.position - start + self.expanded_length - expanded, self.max_depth)

    def parse_location(self) -> Location:
        self.expect("loc", "(")
        location = self.parse_location_body()
        self.expect(")")
        return location

    def parse_location_body(self) -> Location:
        start = self.position
        self.increase_depth()
        if self.is_at("#"):
            location = self.resolve_alias(self.expect_pattern(DIALECT_NAME, "a location"), start)
            if not isinstance(location, Location):
                raise self.make_error("expected a location", start)
        elif self.accept_word("unknown"):
            location = UNKNOWN
        elif self.accept_word("callsite"):
            self.expect("(")
            location = self.parse_location_body()
            self.expect("at")
            self.parse_location_body()
            self.expect(")")
        elif self.accept_word("fused"):
            if self.is_at("<"):
                self.parse_verbatim()
            location = fuse_locations(self.parse_enclosed("[]", self.parse_location_body))
        else:
            location = self.parse_named_location()
        self.depth -= 1
        return location

    def parse_named_location(self) -> Location:
        name = self.parse_string()
        if self.accept(":"):
            line, column = self.parse_integer(), self.parse_integer() if self.accept(":") else 0
            if self.accept_word("to"):  # the end of a range
                self.expect_pattern(re.compile(r"[0-9]*:[0-9]+"), "a line and a column")
            return Location("", name, line, column)
        inner = self.parse_enclosed("()", self.parse_location_body) if self.is_at("(") else []
        return Location(name, inner[0].file, inner[0].line, inner[0].column) if inner else Location(name)


def _make_string_array(content: Any, shape: Shape) -> Any:
    array = np.array(content, object)
    if array.shape not in ((), shape) or not all(isinstance(string, bytes) for string in array.flat):
        raise ValueError(f"the strings do not have the shape {list(shape)}")
    return np.broadcast_to(array, shape)

"""Printing attributes and locations."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.formats.mlir import dense
from tensorkiln.formats.mlir.attributes import (
    Extents,
    Fields,
    Float,
    FunctionReference,
    Integer,
    Keyword,
    Numbers,
    Unit,
    Verbatim,
)
from tensorkiln.formats.mlir.scanner import NAME
from tensorkiln.ir import Location, Symbol, get_splat_value
from tensorkiln.ir.types import F32, F64, SCALARS, Array, Opaque, Tensor, Type, get_scalar_type, get_tensor_type

TF_STRING = Opaque("!tf_type.string")
_NEEDS_ESCAPE = re.compile(rb"[^ !#-\[\]-~]")


def quote_string(text: str | bytes) -> str:
    data = text.encode(errors="surrogateescape") if isinstance(text, str) else text
    return '"' + _NEEDS_ESCAPE.sub(lambda match: b"\\%02X" % match[0][0], data).decode() + '"'


def format_name(name: str) -> str:
    return name if NAME.fullmatch(name) else quote_string(name)


def print_location(location: Location) -> str:
    if location.parts:
        return f"fused[{', '.join(map(print_location, location.parts))}]"
    file_position = f"{quote_string(location.file)}:{location.line}:{location.column}" if location.line else ""
    if location.name:
        return quote_string(location.name) + (file_position and f"({file_position})")
    return file_position or "unknown"


def print_attribute(value: Any) -> str:
    return AttributePrinter().format_attribute(value)


class AttributePrinter:
    """Elides arrays of more than `max_elements` elements, except splats."""

    def __init__(self, max_elements: int | None = None) -> None:
        self.max_elements = max_elements

    def format_dictionary(self, attributes: Mapping[str, Any]) -> str:
        entries = (
            format_name(name) + ("" if isinstance(value, Unit) else f" = {self.format_attribute(value)}")
            for name, value in sorted(attributes.items())
        )
        return f"{{{', '.join(entries)}}}"

    def format_attribute(self, value: Any) -> str:
        if isinstance(value, int) and not isinstance(value, bool | Integer):
            return f"{value} : {'i64' if value < 2**63 else 'ui64'}"
        return self.format_element(value)

    def format_element(self, value: Any) -> str:
        """Formats `value` as a list element, where an i64 needs no type suffix."""
        match value:
            case bool() | np.bool_():
                return str(bool(value)).lower()
            case Integer() | Keyword():
                return value.assembly_format.replace("{}", format(value), 1)
            case Float():
                return value.assembly_format.replace(
                    "{}", _format_float(value, value.assembly_format.rpartition(" ")[2]), 1
                )
            case Numbers():
                items = [
                    _format_float(x, value.assembly_format[6:9]) if isinstance(x, float) else self.format_element(x)
                    for x in value
                ]
                return value.assembly_format.replace("{}", ", ".join(items)).replace(": >", ">")
            case Fields():
                return value.assembly_format.replace(
                    "{}", ", ".join(f"{k} = {self.format_element(v)}" for k, v in value.items())
                )
            case bytes() if self.max_elements is not None and len(value) > self.max_elements:
                return quote_string(value[: self.max_elements] + b"...")
            case str() | bytes():
                return quote_string(value)
            case np.ndarray() | complex() | np.complexfloating():
                return self.format_array(np.asarray(value))
            case np.generic():
                return f"{dense.to_text(np.asarray(value))} : {get_scalar_type(value.dtype)}"
            case int():
                return str(int(value))
            case float():
                with np.errstate(over="ignore"):
                    narrowest = F32 if float(np.float32(value)) == value else F64
                return f"{dense.format_float(value, narrowest)} : {narrowest}"
            case None:
                return "#tf_type.shape<*>"
            case tuple() if isinstance(value, Extents) or _is_dynamic_shape(value):
                return f"#tf_type.shape<{'x'.join('?' if extent is None else str(extent) for extent in value)}>"
            case tuple() | list():
                return f"[{', '.join(map(self.format_element, value))}]"
            case dict():
                return self.format_dictionary(value)
            case FunctionReference():
                return f"#tf_type.func<@{format_name(value.name)}, {self.format_dictionary(value.attributes)}>"
            case Symbol():
                return "@" + format_name(value.name)
            case Location():
                return f"loc({print_location(value)})"
            case Unit():
                return "unit"
            case Verbatim():
                return value.text
            case Type():
                return str(value)
        return quote_string(str(value))

    def format_array(self, array: Array) -> str:
        if array.dtype.kind in "OSU":
            strings = (
                dense.format_nested([quote_string(string) for string in array.flat], array.shape) if array.size else ""
            )
            return f"dense<{strings}> : {Tensor(array.shape, TF_STRING)}"
        if self.max_elements is not None and array.size > self.max_elements and get_splat_value(array) is None:
            return f"dense_resource<__elided__> : {get_tensor_type(array)}"
        return f"dense<{dense.to_text(array)}> : {get_tensor_type(array)}"


def _format_float(number: float, type_name: str) -> str:
    return dense.format_float(number, SCALARS.get(type_name, F64))


def _is_dynamic_shape(items: tuple[Any, ...]) -> bool:
    return {type(item) for item in items} == {int, type(None)}

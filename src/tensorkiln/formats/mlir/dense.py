"""Parsing and printing the elements of dense constants. Input that does not match its type raises ValueError."""

import math
import re
from typing import Any

import numpy as np

from tensorkiln.ir import get_splat_value
from tensorkiln.ir.types import BOOL, Array, Scalar, Shape, get_scalar_type

MAX_LISTED_ELEMENTS = 100  # longer arrays are written in hex
_SEPARATORS = str.maketrans("[](),", "     ")
_ONLY_STRUCTURE = str.maketrans("", "", "".join(c for c in map(chr, range(128)) if c not in "[](),"))
_NOT_DECIMAL = re.compile(r"[^-+0-9.eE\s\[\](),]")
_BOOLEAN_LITERALS = {"true": 1, "false": 0}


def from_bytes(data: bytes | memoryview, shape: Shape, element: Scalar) -> Array:
    """Decodes little-endian `data`, which contains either every element or one splat value."""
    count = math.prod(shape)
    if element is BOOL:
        flags = np.frombuffer(data, np.uint8)
        is_packed = len(data) != count and len(data) == (count + 7) // 8
        array = (np.unpackbits(flags, count=count, bitorder="little") if is_packed else flags) != 0
    elif len(data) % element.size:
        raise ValueError(f"{len(data)} bytes are not a whole number of {element}")
    else:
        array = np.require(np.frombuffer(data, element.dtype), requirements="A")
    if array.size not in (1, count):
        raise ValueError(f"expected {count} elements, not {array.size}")
    return array.reshape(shape) if array.size == count else np.broadcast_to(array.reshape(()), shape)


def from_text(literal: str, shape: Shape, element: Scalar) -> Array:
    """Parses nested lists of numbers, or one splat value. A complex number is a parenthesized pair."""
    tokens = literal.translate(_SEPARATORS).split()
    is_complex, is_splat = element.kind == "c", bool(tokens) and not literal.startswith("[")
    literal_shape = () if is_splat else shape
    has_expected_count = len(tokens) == math.prod(literal_shape) * (1 + is_complex)
    if not has_expected_count or (
        tokens and literal.translate(_ONLY_STRUCTURE) != _build_structure(literal_shape, "(,)" * is_complex)
    ):
        raise ValueError(f"the elements do not have the shape {list(shape)}")
    part = get_scalar_type(np.finfo(element.dtype).dtype) if is_complex else element
    array = (
        _parse_numbers(tokens, part, is_decimal=not _NOT_DECIMAL.search(literal))
        .view(element.dtype)
        .reshape(literal_shape)
    )
    return np.broadcast_to(array, shape) if is_splat else array


def _build_structure(shape: Shape, structure: str) -> str:
    for extent in reversed(shape):
        structure = f"[{','.join([structure] * extent)}]"
    return structure


def _parse_numbers(tokens: list[str], element: Scalar, is_decimal: bool) -> Array:
    if element.is_float and is_decimal:
        with np.errstate(over="ignore"):
            return np.array(tokens, np.float64).astype(element.dtype)
    if element.is_float:
        return np.array([parse_float(token, element) for token in tokens], element.dtype)
    numbers = [
        _BOOLEAN_LITERALS[token] if token in _BOOLEAN_LITERALS else int(token, 16 if "x" in token else 10)
        for token in tokens
    ]
    # A signless integer may be written as signed or as unsigned.
    min_value = 0 if element.kind == "u" else -(1 << element.bits - 1)
    if numbers and not min_value <= min(numbers) <= max(numbers) < 1 << element.bits:
        raise ValueError(f"an element is outside the range of {element}")
    return np.array([number % 2**64 for number in numbers], np.uint64).astype(element.dtype)


def parse_float(token: str, element: Scalar) -> Any:
    """Parses a decimal number or a hexadecimal bit pattern."""
    if not token.startswith("0x"):
        if _NOT_DECIMAL.search(token):
            raise ValueError(f"expected a number, not {token[:20]}")
        with np.errstate(over="ignore"):
            return element.dtype.type(float(token))
    if (bits := int(token, 16)) >> element.bits:
        raise ValueError(f"{token[:20]} has too many bits for {element}")
    return np.array(bits, f"u{element.size}").view(element.dtype)[()]


def format_float(number: Any, element: Scalar) -> str:
    """Formats `number` as MLIR does: with six decimals if that round-trips."""
    with np.errstate(over="ignore", invalid="ignore"):
        exact = element.dtype.type(number)
        if not math.isfinite(exact):
            return f"0x{int(np.asarray(exact).view(f'u{element.size}')):0{2 * element.size}X}"
        short = f"{float(exact):.6e}"
        return short if element.dtype.type(float(short)) == exact else np.format_float_scientific(exact, trim="0")


def to_text(array: Array) -> str:
    element = get_scalar_type(array.dtype)
    if not array.size:
        return ""
    if get_splat_value(array) is not None:
        return _format_element(array.flat[0], element)
    if array.size > MAX_LISTED_ELEMENTS and element.bits >= 8:
        return f'"0x{array.tobytes().hex().upper()}"'
    return format_nested([_format_element(number, element) for number in array.flat], array.shape)


def format_nested(items: list[str], shape: Shape) -> str:
    for extent in reversed(shape):
        items = [f"[{', '.join(items[start : start + extent])}]" for start in range(0, len(items), extent)]
    return items[0]


def _format_element(number: Any, element: Scalar) -> str:
    if element.kind == "c":
        return "({},{})".format(
            *(format_float(part, get_scalar_type(part.dtype)) for part in (number.real, number.imag))
        )
    if element.is_float:
        return format_float(number, element)
    return str(bool(number)).lower() if element is BOOL else str(int(number))

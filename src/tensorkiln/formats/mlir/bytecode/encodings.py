"""The binary encodings of the builtin and VHLO dialects' attributes and types, as the text parser represents them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln.formats.mlir import dense
from tensorkiln.formats.mlir.attributes import UNIT, Float, Integer, Keyword, Verbatim
from tensorkiln.formats.mlir.bytecode.tables import Decoder, Decoders
from tensorkiln.ir import UNKNOWN, Location, Symbol, fuse_locations
from tensorkiln.ir.limits import MAX_RANK, check_tensor
from tensorkiln.ir.types import (
    BOOL,
    F64,
    NONE,
    SCALARS,
    Function,
    Opaque,
    Scalar,
    Tensor,
    Type,
    get_storage_type,
    make_quantized_type,
)

Decode = Callable[[Decoder], Any]
_DYNAMIC_DIMENSION = -(2**63)


def _get_scalar(name: str) -> Type:
    return NONE if name == NONE.name else SCALARS.get(name) or Opaque(name)


def _make_scalar_decoders(first_code: int, names: str) -> dict[int, Decode]:
    """Returns decoders for the parameterless types in `names`, at consecutive codes from `first_code`."""

    def make_decoder(name: str) -> Decode:
        return lambda _: _get_scalar(name)

    return dict(enumerate(map(make_decoder, names.split()), first_code))


def _read_integer_type(fields: Decoder) -> Type:
    bits, signedness = divmod(fields.read_unsigned(), 4)
    return _get_scalar(f"{'ui' if signedness == 2 else 'i'}{bits}")


def _read_complex_type(fields: Decoder) -> Type:
    return _get_scalar(f"complex<{fields.read_type()}>")


def _read_function_type(fields: Decoder) -> Type:
    return Function(fields.read_list(fields.read_type), fields.read_list(fields.read_type))


def _read_tuple_type(fields: Decoder) -> Type:
    return Opaque("tuple", members) if (members := fields.read_list(fields.read_type)) else Opaque("tuple<>")


def _read_tensor_type(fields: Decoder) -> Type:
    shape = tuple(None if size == _DYNAMIC_DIMENSION else size for size in fields.read_list(fields.read_signed))
    if len(shape) > MAX_RANK or any(size and size < 0 for size in shape):
        raise fields.make_error(f"expected up to {MAX_RANK} non-negative dimensions, not {shape[: MAX_RANK + 1]}")
    return Tensor(shape, fields.read_type())


def _read_bounded_tensor_type(fields: Decoder) -> Type:
    fields.read_unsigned()  # the upper bounds are discarded; the type is valid without them
    return _read_tensor_type(fields)


def _read_unranked_tensor_type(fields: Decoder) -> Type:
    return Tensor(None, fields.read_type())


def _read_quantized_type(fields: Decoder, is_per_axis: bool) -> Type:
    def read_scale() -> float:
        return float(_read_scalar(fields, F64))

    is_signed, storage, expressed = fields.read_unsigned() & 1, fields.read_type(Scalar), fields.read_type(Scalar)
    scales: np.ndarray
    zero_points: np.ndarray
    if is_per_axis:
        axis, bounds = fields.read_unsigned(), (fields.read_signed(), fields.read_signed())
        scales, zero_points = np.array(fields.read_list(read_scale)), np.array(fields.read_list(fields.read_signed))
    else:
        axis, scales, zero_points = None, np.array(read_scale()), np.array(fields.read_signed())
        bounds = fields.read_signed(), fields.read_signed()
    if not (storage.is_integer and expressed.is_float and scales.shape == zero_points.shape and scales.size):
        raise fields.make_error(f"a quantized type stores {expressed} as {storage}, with {scales.size} scales")
    if np.any(abs(zero_points) > 2**32) or not np.all(np.isfinite(scales)):
        raise fields.make_error("a scale or a zero point is out of range")
    storage = SCALARS[f"{'i' if is_signed else 'ui'}{storage.bits}"]
    narrower_bounds = None if bounds == storage.limits else bounds
    return make_quantized_type(storage, scales, zero_points, axis=axis, bounds=narrower_bounds, expressed=expressed)


def _read_scalar(fields: Decoder, type: Scalar) -> Any:
    bits = fields.read_byte() if type.bits <= 8 else fields.read_signed()
    return np.array(bits % 2**type.bits, f"u{type.size}").view(type.dtype).item()


def _read_number(fields: Decoder) -> Any:
    type = fields.read_type()
    if not isinstance(type, Scalar) or type.kind == "c":
        return Verbatim(f"0 : {type}")
    value = _read_scalar(fields, type)
    return value if type is BOOL else (Float if type.is_float else Integer)(value).with_format(f"{{}} : {type}")


def _read_elements(fields: Decoder) -> Any:
    type, data = fields.read_type(Tensor), fields.read_bytes(fields.read_unsigned())
    if (element := get_storage_type(type.element)) is None or not type.is_static:
        return Verbatim(f"dense<...> : {type}")
    check_tensor(type)
    try:
        return dense.from_bytes(data, type.shape, element)
    except ValueError as error:
        raise fields.make_error(f"a constant of type {type}: {error}") from None


def _read_array(fields: Decoder) -> tuple[Any, ...]:
    return fields.read_list(fields.read_attribute)


def _read_dictionary(fields: Decoder) -> dict[str, Any]:
    return dict(fields.read_list(lambda: (fields.read_attribute(str), fields.read_attribute())))


def _make_enum_decoder(name: str, cases: str) -> Decode:
    return lambda fields: Keyword(fields.read_entry(cases.split())).with_format(f"#stablehlo<{name} {{}}>")


def read_location(fields: Decoder) -> Location:
    return location if isinstance(location := fields.read_attribute(), Location) else UNKNOWN


def _read_fused_location(fields: Decoder) -> Location:
    return fuse_locations(fields.read_list(lambda: read_location(fields)))


def _read_named_location(fields: Decoder) -> Location:
    name, inner = fields.read_attribute(str), read_location(fields)
    return Location(name, inner.file, inner.line, inner.column)


def _read_range_location(fields: Decoder) -> Location:
    file = fields.read_attribute(str)
    line, column, *_ = *fields.read_list(fields.read_unsigned), 0, 0
    return Location("", file, line, column)


ATTRIBUTES: Decoders = {
    "builtin": {
        0: _read_array,
        1: _read_dictionary,
        2: Decoder.read_string,
        4: lambda fields: Symbol(fields.read_attribute(str)),
        6: Decoder.read_type,
        7: lambda _: UNIT,
        8: _read_number,
        9: _read_number,
        10: read_location,  # of a call site's callee
        11: lambda fields: Location("", fields.read_attribute(str), fields.read_unsigned(), fields.read_unsigned()),
        12: _read_fused_location,
        13: _read_fused_location,
        14: _read_named_location,
        15: lambda _: UNKNOWN,
        18: _read_elements,
        22: _read_range_location,
    },
    "vhlo": {
        1: _read_array,
        2: lambda fields: bool(fields.read_unsigned()),
        3: _make_enum_decoder("comparison_direction", "EQ NE GE GT LE LT"),
        4: _make_enum_decoder("comparison_type", "NOTYPE FLOAT TOTALORDER SIGNED UNSIGNED"),
        6: _read_dictionary,
        7: _make_enum_decoder("fft_type", "FFT IFFT RFFT IRFFT"),
        8: _read_number,
        9: _read_number,
        11: _make_enum_decoder("precision", "DEFAULT HIGH HIGHEST"),
        12: _make_enum_decoder("rng_algorithm", "DEFAULT THREE_FRY PHILOX"),
        13: _make_enum_decoder("rng_distribution", "INVALID UNIFORM NORMAL"),
        14: Decoder.read_string,
        15: _read_elements,
        16: _make_enum_decoder("transpose", "TRANSPOSE_INVALID NO_TRANSPOSE TRANSPOSE ADJOINT"),
        17: Decoder.read_type,
    },
}
TYPES: Decoders = {
    "builtin": {
        0: _read_integer_type,
        **_make_scalar_decoders(1, "index"),
        2: _read_function_type,
        **_make_scalar_decoders(3, "bf16 f16 f32 f64"),
        9: _read_complex_type,
        13: _read_tensor_type,
        14: _read_bounded_tensor_type,
        15: _read_tuple_type,
        18: _read_unranked_tensor_type,
    },
    "vhlo": {
        **_make_scalar_decoders(0, "i1"),
        1: _read_complex_type,
        **_make_scalar_decoders(2, "bf16 f16 f32 f64 f8E4M3FN f8E5M2"),
        8: _read_function_type,
        **_make_scalar_decoders(9, "index i4 i8 i16 i32 i64 ui4 ui8 ui16 ui32 ui64"),
        20: _read_tensor_type,
        21: _read_bounded_tensor_type,
        **_make_scalar_decoders(22, "!stablehlo.token"),
        23: _read_tuple_type,
        24: lambda fields: _read_quantized_type(fields, is_per_axis=False),
        25: _read_unranked_tensor_type,
        **_make_scalar_decoders(27, "f8E4M3FNUZ f8E5M2FNUZ f8E4M3B11FNUZ"),
        30: lambda fields: _read_quantized_type(fields, is_per_axis=True),
        **_make_scalar_decoders(31, "i2 ui2 none tf32 f8E4M3 f8E3M4 f4E2M1FN f6E2M3FN f6E3M2FN f8E8M0FNU"),
    },
}

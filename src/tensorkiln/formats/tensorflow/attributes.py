"""Decodes type, shape, tensor and attribute messages into Python values."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tensorflow.schema import DATA_TYPES, REFERENCE_OFFSET, Message
from tensorkiln.ir import Symbol, types
from tensorkiln.ir.limits import check_tensor
from tensorkiln.ir.types import Array, Opaque, PartialShape, Scalar, Shape, Tensor, Type

# Maps each numeric data type to its element type and its TensorProto value field.
_NUMERIC_TYPES = {
    "FLOAT": (types.F32, "float_val"),
    "DOUBLE": (types.F64, "double_val"),
    "HALF": (types.F16, "half_val"),
    "BFLOAT16": (types.BF16, "half_val"),
    "COMPLEX64": (types.C64, "scomplex_val"),
    "COMPLEX128": (types.C128, "dcomplex_val"),
    "BOOL": (types.BOOL, "bool_val"),
    "INT8": (types.I8, "int_val"),
    "INT16": (types.I16, "int_val"),
    "INT32": (types.I32, "int_val"),
    "INT64": (types.I64, "int64_val"),
    "UINT8": (types.U8, "int_val"),
    "UINT16": (types.U16, "int_val"),
    "UINT32": (types.U32, "uint32_val"),
    "UINT64": (types.U64, "uint64_val"),
}
_QUANTIZED = {"QINT8": "INT8", "QINT16": "INT16", "QINT32": "INT32", "QUINT8": "UINT8", "QUINT16": "UINT16"}
_RETAINED_ATTRIBUTES = ("_tpu_replicate", "_replication_info")  # the cluster that an op belongs to
_FIELD_DTYPES = {"half_val": np.int32, "scomplex_val": np.float32, "dcomplex_val": np.float64, "int_val": np.int32}


def _get_type_name(code: int) -> str:
    number = code - REFERENCE_OFFSET if code > REFERENCE_OFFSET else code
    return DATA_TYPES[number] if 0 <= number < len(DATA_TYPES) else f"dtype{abs(code)}"


def decode_element_type(code: int) -> Type:
    name = _get_type_name(code)
    return _NUMERIC_TYPES[name][0] if name in _NUMERIC_TYPES else Opaque(f"!tf_type.{name.lower()}")


def _get_storage(code: int) -> tuple[Scalar, str]:
    name = _get_type_name(code)
    if (row := _NUMERIC_TYPES.get(_QUANTIZED.get(name, name))) is None:
        raise UnsupportedError(f"a stored tensor of {decode_element_type(code)} is not supported")
    return row


def decode_dynamic_shape(shape: Message) -> PartialShape | None:
    if shape.unknown_rank:
        return None
    extents = tuple([dim.size if dim.size >= 0 else None for dim in shape.dim])
    check_tensor(Tensor(extents, types.U8))
    return extents


def decode_static_shape(shape: Message, code: int) -> Shape:
    extents = tuple([dim.size for dim in shape.dim])
    if min(extents, default=0) < 0:
        raise ModelError(f"a stored tensor has the shape {extents[:8]}")
    check_tensor(Tensor(extents, decode_element_type(code)))
    return extents


def decode_array(content: bytes | Array, code: int, shape: Shape) -> Array:
    """Returns a view of the little-endian `content`, or a copy if it is misaligned."""
    scalar = _get_storage(code)[0]
    if len(content) != math.prod(shape) * scalar.size:
        raise ModelError(f"a {Tensor(shape, scalar)} is stored in {len(content)} bytes")
    if scalar is types.BOOL:
        return np.frombuffer(content, np.uint8).astype(bool).reshape(shape)
    return np.require(np.frombuffer(content, scalar.dtype), requirements="A").reshape(shape)


def decode_tensor(proto: Message) -> Array:
    """Decodes `proto`. If it lists fewer values than its shape requires, the last value is repeated."""
    shape = decode_static_shape(proto.tensor_shape, proto.dtype)
    if _get_type_name(proto.dtype) in ("STRING", "RESOURCE", "VARIANT"):  # the content of a handle is never used
        values = np.array(list(proto.string_val) or [b""], object)
    elif content := proto.tensor_content:
        return decode_array(content, proto.dtype, shape)
    else:
        scalar, field = _get_storage(proto.dtype)
        values = np.array(getattr(proto, field), _FIELD_DTYPES.get(field, scalar.dtype))
        if field == "half_val":  # stores bit patterns
            values = values.astype(np.uint16)
        values = values.astype(scalar.dtype) if field == "int_val" else values.view(scalar.dtype)
        values = values if values.size else np.zeros(1, scalar.dtype)
    count = math.prod(shape)
    if len(values) == 1:
        return np.broadcast_to(values[:1].reshape(()), shape)
    return np.pad(values[:count], (0, max(count - len(values), 0)), "edge").reshape(shape)


def _decode_text(content: bytes) -> str | bytes:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "s": _decode_text,
    "i": int,
    "f": float,
    "b": bool,
    "type": decode_element_type,
    "shape": decode_dynamic_shape,
    "tensor": decode_tensor,
    "func": lambda function: Symbol(function.name),
}


def decode_attribute(value: Message) -> Any:
    kind = value.WhichOneof("value")
    if kind in _DECODERS:
        return _DECODERS[kind](getattr(value, kind))
    return tuple([_DECODERS[field.name](entry) for field, entries in value.list.ListFields() for entry in entries])


def decode_attributes(node: Message) -> dict[str, Any]:
    """Decodes the attributes of `node`, omitting runtime hints (names that start with an underscore)."""
    try:
        return {
            name: decode_attribute(node.attr[name])
            for name in sorted(node.attr)
            if name[:1] != "_" or name in _RETAINED_ATTRIBUTES
        }
    except ValueError as error:
        raise ModelError(f"the node {node.name} has a corrupt attribute: {error}") from None

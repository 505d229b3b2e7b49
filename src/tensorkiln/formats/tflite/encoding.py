"""Schema-driven flatbuffer encoder: the inverse of `decoding`."""

from typing import Any

import flatbuffers
import numpy as np

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.tflite.decoding import Record
from tensorkiln.formats.tflite.schema import ENUMS, IDENTIFIER, NUMBERS, TABLES, UNIONS
from tensorkiln.ir.types import Array

ALIGNMENT = 16  # of a buffer's data, which kernels read in place
_BUILDER_TYPE_NAMES = {"bool": "Bool", "i8": "Int8", "u8": "Uint8", "u16": "Uint16", "i32": "Int32", "u32": "Uint32",
                       "i64": "Int64", "u64": "Uint64", "f32": "Float32"}  # fmt: skip


def encode_model(model: Record) -> bytes:
    """Records may omit fields. A union member names its table under "table"; a `bytes` field may be an array."""
    buffer_bytes = sum(buffer["data"].nbytes + 4 * ALIGNMENT for buffer in model["buffers"] if buffer)
    table_bytes = 256 * sum(len(graph["tensors"]) + 4 for graph in model["subgraphs"])
    try:
        builder = flatbuffers.Builder(
            buffer_bytes + buffer_bytes // 16 + table_bytes
        )  # preallocated: growing copies the weights
        builder.Finish(_Encoder(builder).encode_table("Model", model), IDENTIFIER)
    except flatbuffers.builder.BuilderSizeError:
        raise UnsupportedError("a .tflite file of over 2 GiB cannot be written") from None
    return bytes(memoryview(builder.Bytes)[builder.Head() :])


class _Encoder:
    def __init__(self, builder: flatbuffers.Builder) -> None:
        self.builder = builder
        self.vectors: dict[tuple[str, bytes], int] = {}  # shapes and zero points repeat, and are stored once

    def encode_table(self, name: str, record: Record) -> int:
        slots: list[tuple[str, int, Any, Any]] = []
        # Flatbuffers are built back to front, so encoding the buffers first puts the weights after the graph.
        for field in sorted(TABLES.get(name, ()), key=lambda field: field.name != "buffers"):
            if (value := record.get(field.name)) is None:
                continue
            if field.kind in ENUMS:
                number, members = ENUMS[field.kind]
                slots.append((_BUILDER_TYPE_NAMES[number], field.slot, members.index(value), field.default))
            elif field.kind in NUMBERS:
                slots.append((_BUILDER_TYPE_NAMES[field.kind], field.slot, value, field.default))
            elif field.kind in UNIONS:
                slots.append(("Uint8", field.slot, UNIONS[field.kind].index(value["table"]) + 1, 0))
                slots.append(("UOffsetTRelative", field.slot + 1, self.encode_table(value["table"], value), 0))
            else:
                slots.append(("UOffsetTRelative", field.slot, self.encode_object(field.kind, value), 0))
        self.builder.StartObject(max((slot for _, slot, _, _ in slots), default=-1) + 1)
        for type_name, *entry in slots:
            getattr(self.builder, f"Prepend{type_name}Slot")(*entry)
        return int(self.builder.EndObject())

    def encode_object(self, kind: str, value: Any) -> int:
        if kind == "str":
            return int(self.builder.CreateString(value, errors="replace"))
        if kind == "bytes":
            return self.encode_array(
                value if isinstance(value, np.ndarray) else np.frombuffer(value, np.uint8), ALIGNMENT
            )
        if kind in TABLES:
            return self.encode_table(kind, value)
        if (item := kind[1:-1]) in NUMBERS:
            numbers = np.asarray(value, "<" + NUMBERS[item])
            if (key := (item, numbers.tobytes())) not in self.vectors:
                self.vectors[key] = self.encode_array(numbers, numbers.itemsize, len(numbers))
            return self.vectors[key]
        offsets = [self.encode_table(item, record) for record in value]
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return int(self.builder.EndVector())

    def encode_array(self, array: Array, alignment: int, length: int | None = None) -> int:
        """Copies `array` (any strides) directly into the builder. `length` defaults to its size in bytes."""
        builder = self.builder
        builder.StartVector(1, array.nbytes, alignment)
        builder.head -= array.nbytes
        np.frombuffer(builder.Bytes, array.dtype, array.size, builder.head).reshape(array.shape)[...] = array
        builder.vectorNumElems = array.nbytes if length is None else length
        return int(builder.EndVector())

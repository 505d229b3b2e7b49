"""Schema-driven flatbuffer decoder that validates every offset."""

import struct
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.formats.tflite.schema import ENUMS, IDENTIFIER, NUMBERS, TABLES, UNIONS, Field

# A table's fields by name. Absent fields have their defaults; a union member stores its table name under "table".
Record = dict[str, Any]

MAX_FILE_BYTES = 1 << 32
_NUMBERS = {kind: struct.Struct(f"<{code}") for kind, code in NUMBERS.items()}


def decode_model(data: bytes | memoryview) -> Record:
    """Returns the root `Model` record. `bytes` fields are views of `data`."""
    view = memoryview(data)
    if len(view) > MAX_FILE_BYTES:
        raise ModelError("the file is larger than 4 GiB")
    if view[4:8] != IDENTIFIER:
        raise ModelError("not a .tflite file: it lacks the identifier TFL3")
    decoder = _Decoder(view)
    try:
        return decoder.read_table("Model", decoder.follow_offset(0))
    except struct.error:
        raise make_corruption_error("an offset is out of bounds") from None


def get_table_defaults(table: str) -> Record:
    return {field.name: _get_field_default(field) for field in TABLES.get(table, ())}


def make_corruption_error(message: str) -> ModelError:
    return ModelError(f"the .tflite file is corrupt: {message}")


def _get_field_default(field: Field) -> Any:
    if field.kind in NUMBERS:
        return {"bool": bool, "f32": float}.get(field.kind, int)(field.default)
    if field.kind in ENUMS:
        return ENUMS[field.kind].members[field.default]
    return () if field.kind[0] == "[" else {"str": "", "bytes": b""}.get(field.kind)


class _Decoder:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.default_records: dict[str, Record] = {}
        # Offsets may share their targets, so a small file could otherwise decode to any size.
        self.remaining_budget = 4 * len(data) + 4096

    def read_number(self, kind: str, position: int) -> Any:
        return _NUMBERS[kind].unpack_from(self.data, position)[0]

    def follow_offset(self, position: int) -> int:
        return position + int(self.read_number("u32", position))

    def consume_budget(self, amount: int) -> None:
        self.remaining_budget -= amount
        if self.remaining_budget < 0:
            raise make_corruption_error("its tables overlap")

    def read_table(self, name: str, position: int) -> Record:
        self.consume_budget(16)
        if name not in self.default_records:
            self.default_records[name] = get_table_defaults(name)
        record = self.default_records[name].copy()
        if (vtable := position - self.read_number("i32", position)) < 0:
            raise make_corruption_error("an offset is out of bounds")
        fields = TABLES.get(name, ())
        count = min(self.read_number("u16", vtable) // 2 - 2, fields[-1].slot + 2 if fields else 0)
        offsets = struct.unpack_from(f"<{max(count, 0)}H", self.data, vtable + 4)
        for field in fields:
            if field.slot >= count or not offsets[field.slot]:
                continue
            if field.kind not in UNIONS:
                record[field.name] = self.read_value(field.kind, position + offsets[field.slot])
            elif field.slot + 1 < count and offsets[field.slot + 1]:
                tag = self.read_number("u8", position + offsets[field.slot])
                record[field.name] = self.read_union(field.kind, tag, position + offsets[field.slot + 1])
        return record

    def read_union(self, kind: str, tag: int, position: int) -> Record | None:
        if not tag:
            return None
        name = UNIONS[kind][tag - 1] if tag <= len(UNIONS[kind]) else f"{kind} {tag}"
        return {"table": name, **self.read_table(name, self.follow_offset(position))}

    def read_value(self, kind: str, position: int) -> Any:
        if kind in NUMBERS:
            return self.read_number(kind, position)
        if kind in ENUMS:
            stored, members = ENUMS[kind]
            if not 0 <= (index := self.read_number(stored, position)) < len(members):
                raise make_corruption_error(f"{index} is not a known {kind.lower()}")
            return members[index]
        start = self.follow_offset(position)
        return (
            self.read_table(kind, start)
            if kind in TABLES
            else self.read_vector(kind, start + 4, self.read_number("u32", start))
        )

    def read_vector(self, kind: str, start: int, length: int) -> Any:
        if start + length > len(self.data):
            raise make_corruption_error(f"a vector of length {length} at byte {start} is out of bounds")
        if kind == "bytes":
            return self.data[start : start + length]
        self.consume_budget(length)
        if kind == "str":
            return str(self.data[start : start + length], "utf-8", "replace")
        if (entry := kind[1:-1]) in NUMBERS:
            return struct.unpack_from(f"<{length}{NUMBERS[entry]}", self.data, start)
        return tuple([self.read_table(entry, self.follow_offset(start + 4 * index)) for index in range(length)])

"""A bytecode file's tables of strings, op names, attributes and types. Ops refer to their entries by index."""

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.mlir.attributes import Verbatim
from tensorkiln.formats.mlir.bytecode.cursor import MAGIC, Cursor, decode_text
from tensorkiln.formats.mlir.type_parser import ALIAS_ALLOWANCE, ALIAS_GROWTH
from tensorkiln.ir.limits import MAX_NESTING_DEPTH
from tensorkiln.ir.types import Opaque, Type


class Version(enum.IntEnum):
    """The version of the container that introduced each feature."""

    DIALECT_VERSIONS = 1
    REGION_SECTIONS = 2
    USE_LIST_ORDERS = 3
    OPTIONAL_ARGUMENT_LOCATIONS = 4
    PROPERTIES = 5
    LATEST = 6


class Section(enum.IntEnum):
    STRINGS = 0
    DIALECTS = 1
    ENTRY_DATA = 2
    ENTRY_SIZES = 3
    IR = 4
    PROPERTIES = 8


Decoders = Mapping[str, Mapping[int, Callable[["Decoder"], Any]]]  # by dialect, then by the code that starts an entry


@dataclass(slots=True)
class Entry:
    """An attribute or a type, decoded on first use."""

    dialect: str
    span: Cursor
    is_binary: bool  # otherwise it is MLIR text
    value: Any = None
    node_count: int = 0  # with the entries that it refers to expanded
    depth: int = 0


class OpName(NamedTuple):
    dialect: str
    name: str


class Tables:
    def __init__(self, data: memoryview, attribute_decoders: Decoders, type_decoders: Decoders) -> None:
        self.attribute_decoders, self.type_decoders = attribute_decoders, type_decoders
        self.max_node_count = ALIAS_GROWTH * len(data) + ALIAS_ALLOWANCE
        self.sections = self._read_header(Cursor(data, 0, len(data)))
        self.strings = _read_strings(self.sections[Section.STRINGS])
        self._read_dialects(self.sections[Section.DIALECTS])
        self._read_entries(self.sections[Section.ENTRY_SIZES], self.sections[Section.ENTRY_DATA])
        section = self.sections.get(Section.PROPERTIES)
        self.properties = section.read_list(lambda: section.read_span(section.read_unsigned())) if section else ()

    def _read_header(self, file: Cursor) -> dict[int, Cursor]:
        if file.read_bytes(len(MAGIC)) != MAGIC:
            raise file.make_error(f"expected the magic number {MAGIC!r}")
        self.version = file.read_unsigned()
        if self.version > Version.LATEST:
            raise UnsupportedError(f"MLIR bytecode has version {self.version}; the latest known is {Version.LATEST}")
        while file.read_byte():  # the producer's name
            pass
        sections: dict[int, Cursor] = {}
        while not file.at_end:
            sections.update([file.read_section()])
        for section in Section:
            if section not in sections and (section != Section.PROPERTIES or self.version >= Version.PROPERTIES):
                raise file.make_error(f"the section {section.name} is missing")
        return sections

    def _read_string(self, section: Cursor, flagged_since: Version) -> tuple[str, bool]:
        index, flag = section.read_flagged() if self.version >= flagged_since else (section.read_unsigned(), False)
        return section.read_entry(self.strings, index), flag

    def _read_groups(self, section: Cursor) -> Iterator[str]:
        """Items are grouped by dialect. Yields the dialect of each item; the caller then reads the item."""
        while not section.at_end:
            dialect = section.read_entry(self.dialects)
            yield from (dialect for _ in range(section.read_unsigned()))

    def _read_dialects(self, section: Cursor) -> None:
        def read_dialect() -> str:
            name, has_version = self._read_string(section, Version.DIALECT_VERSIONS)
            if has_version:
                section.read_section()
            return name

        self.dialects = section.read_list(read_dialect)
        if self.version >= Version.OPTIONAL_ARGUMENT_LOCATIONS:
            section.read_unsigned()  # the number of op names
        self.op_names = [
            OpName(dialect, self._read_string(section, Version.PROPERTIES)[0]) for dialect in self._read_groups(section)
        ]

    def _read_entries(self, sizes: Cursor, data: Cursor) -> None:
        attribute_count, _type_count = sizes.read_unsigned(), sizes.read_unsigned()
        entries = []
        for dialect in self._read_groups(sizes):
            size, is_binary = sizes.read_flagged()
            entries.append(Entry(dialect, data.read_span(size), is_binary))
        self.attributes, self.types = entries[:attribute_count], entries[attribute_count:]


def _read_strings(section: Cursor) -> list[str]:
    """Reads the string table. Sizes are stored in reverse order and include the NUL terminator."""
    sizes = section.read_list(section.read_unsigned)
    return [decode_text(section.read_bytes(size)[:-1]) for size in reversed(sizes)]


class Decoder(Cursor):
    """A cursor that resolves indices into the tables."""

    def __init__(self, tables: Tables, span: Cursor, level: int = 0) -> None:
        super().__init__(span.data, span.position, span.end)
        self.tables, self.level = tables, level
        self.node_count = self.depth = 1

    def read_string(self) -> str:
        return self.read_entry(self.tables.strings)

    def read_attribute(self, kind: type = object) -> Any:
        value = self._decode_entry(
            self.read_entry(self.tables.attributes), self.tables.attribute_decoders, Verbatim, "#"
        )
        return self._require_kind(value, kind)

    def read_type(self, kind: type = Type, index: int | None = None) -> Any:
        value = self._decode_entry(self.read_entry(self.tables.types, index), self.tables.type_decoders, Opaque, "!")
        return self._require_kind(value, kind)

    def _require_kind(self, value: Any, kind: type) -> Any:
        if not isinstance(value, kind):
            raise self.make_error(f"expected a {kind.__name__}, not a {type(value).__name__}")
        return value

    def _decode_entry(self, entry: Entry, decoders: Decoders, make_opaque: Callable[[str], Any], sigil: str) -> Any:
        """Decodes and caches `entry`. An unknown kind stays opaque, and raises only when its value is used."""
        if self.level + entry.depth > MAX_NESTING_DEPTH:
            raise self.make_error(f"attributes or types are cyclic, or nest over {MAX_NESTING_DEPTH} deep")
        if not entry.node_count:
            fields = Decoder(self.tables, entry.span, self.level + 1)
            if not entry.is_binary:
                entry.value = make_opaque(decode_text(fields.read_bytes(fields.end - fields.position)[:-1]))
            elif decode := decoders.get(entry.dialect, {}).get(code := fields.read_unsigned()):
                entry.value = decode(fields)
            else:
                entry.value = make_opaque(f"{sigil}{entry.dialect}.code_{code}")
            if fields.node_count > self.tables.max_node_count:
                raise self.make_error(f"an attribute or a type expands to {fields.node_count} nodes")
            entry.node_count, entry.depth = fields.node_count, fields.depth
        self.node_count += entry.node_count
        self.depth = max(self.depth, entry.depth + 1)
        return entry.value

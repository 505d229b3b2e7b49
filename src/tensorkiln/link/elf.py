"""The ELF file format: its records in each class and byte order, and reading a relocatable object."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

MAGIC = b"\x7fELF"
EI_NIDENT = 16
ET_DYN = 3
SHT_PROGBITS, SHT_SYMTAB, SHT_STRTAB, SHT_RELA, SHT_DYNAMIC, SHT_NOBITS, SHT_REL, SHT_DYNSYM = 1, 2, 3, 4, 6, 8, 9, 11
SHT_GNU_HASH, SHT_ATTRIBUTES = 0x6FFFFFF6, 0x70000003
SHF_WRITE, SHF_ALLOC, SHF_EXECINSTR = 1, 2, 4
STB_LOCAL, STB_GLOBAL = 0, 1
STT_NOTYPE, STT_OBJECT, STT_FUNC = 0, 1, 2
SHN_UNDEF = 0
PT_LOAD, PT_DYNAMIC, PT_GNU_STACK = 1, 2, 0x6474E551
PF_X, PF_W, PF_R = 1, 2, 4
DT_NULL, DT_NEEDED, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT, DT_SONAME, DT_GNU_HASH = (
    0,
    1,
    5,
    6,
    10,
    11,
    14,
    0x6FFFFEF5,
)
DT_RELOCATIONS = {"rela": (7, 8, 9), "rel": (17, 18, 19)}  # the table's address, its size, and an entry's size

# Each record's fields in file order, as name:format. W and w are the class's unsigned and signed words.
_RECORDS = {
    "header": "type:H machine:H version:I entry:W phoff:W shoff:W flags:I ehsize:H phentsize:H phnum:H shentsize:H "
    "shnum:H shstrndx:H",
    "section": "name:I type:I flags:W address:W offset:W size:W link:I info:I alignment:W entry_size:W",
    "segment": "type:I flags:I offset:W address:W physical:W file_size:W size:W alignment:W",
    "symbol": "name:I info:B other:B section:H value:W size:W",
    "rel": "offset:W info:W",
    "rela": "offset:W info:W addend:w",
    "dynamic": "tag:w value:W",
}
_RECORDS_32 = _RECORDS | {
    "segment": "type:I offset:W address:W physical:W file_size:W size:W flags:I alignment:W",
    "symbol": "name:I value:W size:W info:B other:B section:H",
}


class Encoding:
    """Packs and unpacks records in the class and byte order that `identity` (e_ident) specifies."""

    def __init__(self, identity: bytes) -> None:
        self.identity = identity[:EI_NIDENT]
        self.word_size = 4 * identity[4]
        self.byte_order: Literal["little", "big"] = "little" if identity[5] == 1 else "big"
        self.symbol_shift = 32 if self.word_size == 8 else 8  # of a relocation's `info`, whose low bits are its type
        words = str.maketrans("Ww", "Qq" if self.word_size == 8 else "Ii")
        self._records = {}
        for record, text in (_RECORDS if self.word_size == 8 else _RECORDS_32).items():
            names, codes = zip(*(item.split(":") for item in text.split()), strict=True)
            layout = ("<" if self.byte_order == "little" else ">") + "".join(codes).translate(words)
            self._records[record] = names, struct.Struct(layout)

    def get_record_size(self, record: str) -> int:
        return self._records[record][1].size

    def pack(self, record: str, /, **fields: int) -> bytes:
        names, layout = self._records[record]
        return layout.pack(*(fields.get(name, 0) for name in names))

    def unpack(self, record: str, data: bytes, offset: int, count: int = 1) -> Iterator[dict[str, int]]:
        names, layout = self._records[record]
        for values in layout.iter_unpack(data[offset : offset + count * layout.size]):
            yield dict(zip(names, values, strict=True))


@dataclass(eq=False)
class Section:
    name: str
    type: int = SHT_PROGBITS
    flags: int = SHF_ALLOC
    alignment: int = 1
    data: bytearray = field(default_factory=bytearray)
    relocations: list[Relocation] = field(default_factory=list)
    address: int = 0

    def append(self, data: bytes | bytearray, alignment: int = 1) -> int:
        """Adds bytes at the next aligned offset, and returns that offset."""
        self.alignment = max(self.alignment, alignment)
        self.data += bytes(-len(self.data) % alignment)
        offset = len(self.data)
        self.data += data
        return offset


@dataclass(eq=False)
class Symbol:
    name: str
    section: Section | None = None  # None if the object does not define it
    offset: int = 0
    size: int = 0
    type: int = STT_NOTYPE
    binding: int = STB_LOCAL
    other: int = 0  # the visibility, and on POWER the distance to a function's local entry

    @property
    def address(self) -> int:
        return self.section.address + self.offset if self.section else 0

    @property
    def is_exported(self) -> bool:
        return self.section is not None and self.binding != STB_LOCAL and not self.other & 3


@dataclass
class Relocation:
    offset: int
    type: int
    symbol: Symbol
    addend: int | None  # None if the addend is implicit in the relocated field


@dataclass
class ObjectFile:
    encoding: Encoding
    machine: int
    flags: int
    sections: list[Section]
    symbols: list[Symbol]


class StringTable(Section):
    """A string table under construction."""

    def __init__(self, name: str, flags: int = 0) -> None:
        super().__init__(name, SHT_STRTAB, flags, data=bytearray(1))
        self._offsets = {"": 0}

    def intern(self, text: str) -> int:
        if text not in self._offsets:
            self._offsets[text] = self.append(text.encode() + b"\0")
        return self._offsets[text]


def read_object(data: bytes) -> ObjectFile:
    """Parses an object that LLVM has just emitted, without validation."""
    encoding = Encoding(data)
    (header,) = encoding.unpack("header", data, EI_NIDENT)
    rows = list(encoding.unpack("section", data, header["shoff"], header["shnum"]))

    def read_string(table: int, offset: int) -> str:
        start = rows[table]["offset"] + offset
        return data[start : data.index(0, start)].decode()

    def read_entries(record: str, row: dict[str, int]) -> Iterator[dict[str, int]]:
        return encoding.unpack(record, data, row["offset"], row["size"] // encoding.get_record_size(record))

    sections = [
        Section(
            read_string(header["shstrndx"], row["name"]),
            row["type"],
            row["flags"],
            max(row["alignment"], 1),
            bytearray(row["size"] if row["type"] == SHT_NOBITS else data[row["offset"] : row["offset"] + row["size"]]),
        )
        for row in rows
    ]
    (table,) = (row for row in rows if row["type"] == SHT_SYMTAB)
    symbols = [
        Symbol(
            read_string(table["link"], entry["name"]),
            sections[entry["section"]] if SHN_UNDEF < entry["section"] < len(sections) else None,
            entry["value"],
            entry["size"],
            entry["info"] & 15,
            entry["info"] >> 4,
            entry["other"],
        )
        for entry in read_entries("symbol", table)
    ]
    for row in rows:
        if row["type"] in (SHT_REL, SHT_RELA):
            for entry in read_entries("rela" if row["type"] == SHT_RELA else "rel", row):
                symbol_index, type = divmod(entry["info"], 1 << encoding.symbol_shift)
                relocation = Relocation(entry["offset"], type, symbols[symbol_index], entry.get("addend"))
                sections[row["info"]].relocations.append(relocation)
    return ObjectFile(encoding, header["machine"], header["flags"], sections, symbols)


def merge_objects(objects: Sequence[ObjectFile]) -> ObjectFile:
    """Concatenates the sections and symbols of `objects`, which must have the same target."""
    sections = [section for object_file in objects for section in object_file.sections]
    return replace(
        objects[0], sections=sections, symbols=[symbol for object_file in objects for symbol in object_file.symbols]
    )

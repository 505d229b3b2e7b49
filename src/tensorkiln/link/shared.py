"""Links relocatable objects, and blobs of data that they refer to by name, into an ELF shared library.

The segments are: headers, dynamic tables and constants; code; variables; blobs. Blobs are last, so that their size
cannot move anything else out of an instruction's addressing range.
"""

from collections.abc import Mapping, Sequence

from tensorkiln.link import elf
from tensorkiln.link.elf import Section, StringTable, Symbol
from tensorkiln.link.image import Image
from tensorkiln.link.imports import get_needed_libraries
from tensorkiln.loader.abi import ALIGNMENT
from tensorkiln.loader.files import Bytes


def link_shared_library(
    objects: Sequence[bytes], blobs: Mapping[str, Sequence[Bytes]], soname: str = ""
) -> list[Bytes]:
    """Returns the library as chunks to write in order. The chunks reference `blobs` without copying them."""
    return _Library(elf.merge_objects([elf.read_object(data) for data in objects]), blobs, soname).build_chunks()


def _compute_gnu_hash(name: str) -> int:
    value = 5381
    for byte in name.encode():
        value = (value * 33 + byte) & 0xFFFFFFFF
    return value


class _Library:
    def __init__(self, source: elf.ObjectFile, blobs: Mapping[str, Sequence[Bytes]], soname: str) -> None:
        self.source, self.encoding, word = source, source.encoding, source.encoding.word_size
        # Empty blobs get one byte, since some loaders reject an empty segment.
        self.blobs = {Section(f".rodata.{name}", alignment=ALIGNMENT): blob or [b"\0"] for name, blob in blobs.items()}
        starts = [
            Symbol(name, section, 0, self._get_section_size(section), elf.STT_OBJECT)
            for name, section in zip(blobs, self.blobs, strict=True)
        ]
        self.image = image = Image(source, starts)
        self.exports = [symbol for symbol in image.symbols if symbol.is_exported]
        self.record = record = image.machine.record

        self.hash = Section(".gnu.hash", elf.SHT_GNU_HASH, alignment=word, data=self._build_hash_table())
        self.dynamic_symbols = Section(".dynsym", elf.SHT_DYNSYM, alignment=word)
        self.dynamic_names = StringTable(".dynstr", elf.SHF_ALLOC)
        self.relocations = Section(f".{record}.dyn", elf.SHT_RELA if record == "rela" else elf.SHT_REL, alignment=word)
        self.dynamic = Section(".dynamic", elf.SHT_DYNAMIC, elf.SHF_ALLOC | elf.SHF_WRITE, word)
        self.symbols = Section(".symtab", elf.SHT_SYMTAB, 0, word)
        self.names = StringTable(".strtab")
        self.libraries = [(elf.DT_NEEDED, name) for name in get_needed_libraries([item.name for item in image.imports])]
        self.libraries += [(elf.DT_SONAME, soname)] if soname else []

        self.segments = [
            (elf.PF_R, [self.hash, self.dynamic_symbols, self.dynamic_names, self.relocations, image.constants]),
            (elf.PF_R | elf.PF_X, [image.code]),
            (elf.PF_R | elf.PF_W, [self.dynamic, image.got, image.variables]),
            (elf.PF_R, list(self.blobs)),
        ]
        attributes = [section for section in source.sections if section.type == elf.SHT_ATTRIBUTES][:1]
        self.unloaded = [*attributes, self.symbols, self.names]
        self.sections = [*(section for _, sections in self.segments for section in sections), *self.unloaded]
        self.section_indices: dict[Section | None, int] = {item: n for n, item in enumerate([None, *self.sections])}
        self.offsets: dict[Section, int] = {}

    def build_chunks(self) -> list[Bytes]:
        # The tables contain addresses, which depend on the tables' sizes, so they are filled before and after layout.
        self.relocations.data = bytearray(self.image.pointer_count * self.encoding.get_record_size(self.record))
        self._fill_tables()
        end = self._assign_addresses()
        self._fill_tables()
        self._apply_relocations()

        chunks: list[Bytes] = [self._build_file_header(end) + self._build_segment_headers()]
        position = len(chunks[0])
        for section in self.sections:
            chunks += [bytes(self.offsets[section] - position), *self.blobs.get(section, [section.data])]
            position = self.offsets[section] + self._get_section_size(section)
        return [*chunks, bytes(end - position), self._build_section_headers()]

    def _get_section_size(self, section: Section) -> int:
        return sum(map(len, self.blobs.get(section, [section.data])))

    def _assign_addresses(self) -> int:
        """Assigns section offsets and addresses, and returns the offset of the section header table.

        Each segment is mapped one page further from its offset than the last, so the file needs no padding.
        """
        position = len(self._build_file_header(0)) + (len(self.segments) + 2) * self.encoding.get_record_size("segment")
        for index, sections in enumerate([*(sections for _, sections in self.segments), self.unloaded]):
            for section in sections:
                self.offsets[section] = position = position + -position % section.alignment
                if section.flags & elf.SHF_ALLOC:
                    section.address = position + index * self.image.machine.page_size
                position += self._get_section_size(section)
        return position + -position % self.encoding.word_size

    def _build_hash_table(self) -> bytearray:
        """Builds a GNU hash table with one bucket and an all-ones Bloom filter, since the export count is small."""
        first = 1 + len(self.image.imports)
        chain = [_compute_gnu_hash(symbol.name) & ~1 | (symbol is self.exports[-1]) for symbol in self.exports]
        words = [1, first, 1, 0, *[0xFFFFFFFF] * (self.encoding.word_size // 4), first if chain else 0, *chain]
        return bytearray(b"".join(word.to_bytes(4, self.encoding.byte_order) for word in words))

    def _build_symbol_table(self, symbols: list[Symbol], names: StringTable) -> bytearray:
        table = bytearray(self.encoding.pack("symbol"))
        for symbol in symbols:
            binding = elf.STB_GLOBAL if symbol.is_exported or symbol.section is None else elf.STB_LOCAL
            table += self.encoding.pack(
                "symbol",
                name=names.intern(symbol.name),
                info=binding << 4 | symbol.type,
                other=symbol.other,
                section=self.section_indices[symbol.section],
                value=symbol.address,
                size=symbol.size,
            )
        return table

    def _fill_tables(self) -> None:
        local = [symbol for symbol in self.image.symbols if not symbol.is_exported]
        self.symbols.data = self._build_symbol_table([*local, *self.exports], self.names)
        self.dynamic_symbols.data = self._build_symbol_table([*self.image.imports, *self.exports], self.dynamic_names)
        for section in self.sections:
            self.names.intern(section.name)
        relocations = self.relocations.address, len(self.relocations.data), self.encoding.get_record_size(self.record)
        entries = [
            *((tag, self.dynamic_names.intern(name)) for tag, name in self.libraries),
            (elf.DT_GNU_HASH, self.hash.address),
            (elf.DT_SYMTAB, self.dynamic_symbols.address),
            (elf.DT_SYMENT, self.encoding.get_record_size("symbol")),
            (elf.DT_STRTAB, self.dynamic_names.address),
            (elf.DT_STRSZ, len(self.dynamic_names.data)),
            *zip(elf.DT_RELOCATIONS[self.record], relocations, strict=True),
            (elf.DT_NULL, 0),
        ]
        self.dynamic.data = bytearray().join(self.encoding.pack("dynamic", tag=tag, value=n) for tag, n in entries)

    def _apply_relocations(self) -> None:
        symbol_indices = {symbol: index for index, symbol in enumerate(self.image.imports, 1)}
        self.relocations.data = bytearray()
        for relocation in self.image.apply_relocations():
            info = symbol_indices.get(relocation.symbol, 0) << self.encoding.symbol_shift | relocation.type
            self.relocations.append(
                self.encoding.pack(self.record, offset=relocation.offset, info=info, addend=relocation.addend or 0)
            )

    def _build_file_header(self, section_headers: int) -> bytes:
        size = elf.EI_NIDENT + self.encoding.get_record_size("header")
        return self.encoding.identity + self.encoding.pack(
            "header",
            type=elf.ET_DYN,
            machine=self.source.machine,
            version=1,
            flags=self.source.flags | self.image.machine.flags,
            ehsize=size,
            phoff=size,
            phentsize=self.encoding.get_record_size("segment"),
            phnum=len(self.segments) + 2,
            shoff=section_headers,
            shentsize=self.encoding.get_record_size("section"),
            shnum=len(self.section_indices),
            shstrndx=self.section_indices[self.names],
        )

    def _build_segment_headers(self) -> bytes:
        def pack_segment(type: int, flags: int, sections: list[Section], alignment: int) -> bytes:
            first, last = sections[0], sections[-1]
            offset, address = (0, 0) if first is self.hash else (self.offsets[first], first.address)
            size = self.offsets[last] + self._get_section_size(last) - offset
            return self.encoding.pack("segment", type=type, flags=flags, offset=offset, address=address,
                                      physical=address, file_size=size, size=size, alignment=alignment)  # fmt: skip

        loads = b"".join(pack_segment(elf.PT_LOAD, *segment, self.image.machine.page_size) for segment in self.segments)
        dynamic = pack_segment(elf.PT_DYNAMIC, elf.PF_R | elf.PF_W, [self.dynamic], self.encoding.word_size)
        return loads + dynamic + self.encoding.pack("segment", type=elf.PT_GNU_STACK, flags=elf.PF_R | elf.PF_W)

    def _build_section_headers(self) -> bytes:
        first_global = 1 + len(self.image.symbols) - len(self.exports)
        tables = {  # the section that a table refers to, its `info`, and its kind of record
            self.hash: (self.dynamic_symbols, 0, None),
            self.dynamic_symbols: (self.dynamic_names, 1, "symbol"),
            self.relocations: (self.dynamic_symbols, 0, self.record),
            self.dynamic: (self.dynamic_names, 0, "dynamic"),
            self.symbols: (self.names, first_global, "symbol"),
        }
        headers = [self.encoding.pack("section")]
        for section in self.sections:
            linked, info, record = tables.get(section, (None, 0, None))
            headers.append(
                self.encoding.pack(
                    "section",
                    name=self.names.intern(section.name),
                    type=section.type,
                    flags=section.flags,
                    address=section.address,
                    offset=self.offsets[section],
                    size=self._get_section_size(section),
                    link=self.section_indices[linked],
                    info=info,
                    alignment=section.alignment,
                    entry_size=self.encoding.get_record_size(record) if record else 0,
                )
            )
        return b"".join(headers)

"""Merges an object's sections into a library's output sections, and applies its relocations."""

from dataclasses import replace

from tensorkiln.errors import UnsupportedError
from tensorkiln.link import elf
from tensorkiln.link.elf import ObjectFile, Relocation, Section, Symbol
from tensorkiln.link.machines import MACHINES
from tensorkiln.link.relocation import Site, create_data_field

_UNWIND_TABLES = (".eh_frame", ".ARM.exidx", ".ARM.extab")  # nothing throws, so nothing unwinds
_TOC_BIAS = 0x8000  # POWER's TOC pointer is biased so that signed offsets cover 64 KiB


class Image:
    """Constants, code and variables, with a slot in the GOT and a stub for each symbol that needs them."""

    def __init__(self, source: ObjectFile, provided: list[Symbol]) -> None:
        if source.machine not in MACHINES:
            raise UnsupportedError("the linker has no relocations for this target; write a .o file instead")
        self.machine, self.encoding = MACHINES[source.machine], source.encoding
        self.constants = Section(".rodata")
        self.code = Section(".text", flags=elf.SHF_ALLOC | elf.SHF_EXECINSTR)
        self.got = Section(".got", flags=elf.SHF_ALLOC | elf.SHF_WRITE, alignment=source.encoding.word_size)
        self.variables = Section(".data", flags=elf.SHF_ALLOC | elf.SHF_WRITE)
        self._toc = Symbol(".TOC.", self.got, _TOC_BIAS)
        self._slots: dict[Symbol, Symbol] = {}
        self._stubs: dict[Symbol, Symbol] = {}

        self.symbols = self._merge_sections(source)
        global_symbols = (symbol for symbol in self.symbols if symbol.binding != elf.STB_LOCAL)
        symbols_by_name = {symbol.name: symbol for symbol in (self._toc, *provided, *global_symbols)}
        undefined: dict[Symbol, None] = {}
        for section in (self.constants, self.code, self.variables):
            for relocation in list(section.relocations):
                if relocation.symbol.section is None:
                    relocation.symbol = symbols_by_name.setdefault(relocation.symbol.name, relocation.symbol)
                if relocation.symbol.section is None:
                    undefined[relocation.symbol] = None
                self._redirect_relocation(section, relocation)
        self.imports = list(undefined)
        self.symbols += [*provided, *self._stubs.values()]

    def _merge_sections(self, source: ObjectFile) -> list[Symbol]:
        """Merges the sections and symbols of `source` into this image, and returns the symbols for `.symtab`."""
        placements: dict[Section | None, tuple[Section, int]] = {}
        for section in source.sections:
            if not section.flags & elf.SHF_ALLOC or section.name.startswith(_UNWIND_TABLES):
                continue
            data = self.variables if section.flags & elf.SHF_WRITE else self.constants
            output_section = self.code if section.flags & elf.SHF_EXECINSTR else data
            start = output_section.append(section.data, section.alignment)
            placements[section] = output_section, start
            relocations = (
                relocation for relocation in section.relocations if relocation.type not in self.machine.ignored
            )
            output_section.relocations += [
                replace(relocation, offset=start + relocation.offset) for relocation in relocations
            ]
        retained = [symbol for symbol in source.symbols if symbol.section in placements]
        for symbol in retained:
            symbol.section, start = placements[symbol.section]
            symbol.offset += start
        return [symbol for symbol in retained if symbol.name and not symbol.name.startswith(".L")]

    def _redirect_relocation(self, section: Section, relocation: Relocation) -> None:
        """Redirects `relocation` to its symbol's GOT slot or PLT stub, if it needs one."""
        if relocation.type == self.machine.pointer and section is self.variables:
            return
        if (rule := self.machine.rules.get(relocation.type)) is None:
            raise UnsupportedError(f"cannot link: relocation {relocation.type} in {section.name} is not supported")
        if rule.indirection == "got":
            relocation.symbol = self._get_got_slot(relocation.symbol)
        elif relocation.symbol.section is None and rule.indirection == "stub":
            relocation.symbol = self._get_plt_stub(relocation.symbol)
        elif relocation.symbol.section is None:
            raise UnsupportedError(f"cannot link: {rule.name} cannot refer to the imported {relocation.symbol.name}")

    def _get_got_slot(self, symbol: Symbol) -> Symbol:
        if symbol not in self._slots:
            offset = self.got.append(bytes(self.encoding.word_size))
            self.got.relocations.append(Relocation(offset, self.machine.pointer, symbol, 0))
            self._slots[symbol] = Symbol(f"{symbol.name}@got", self.got, offset)
        return self._slots[symbol]

    def _get_plt_stub(self, symbol: Symbol) -> Symbol:
        if symbol not in self._stubs:
            start = self.code.append(self.machine.stub, alignment=16)
            for offset, type, addend in self.machine.stub_relocations:
                self.code.relocations.append(Relocation(start + offset, type, self._get_got_slot(symbol), addend))
            self._stubs[symbol] = Symbol(f"{symbol.name}@plt", self.code, start, len(self.machine.stub), elf.STT_FUNC)
        return self._stubs[symbol]

    @property
    def pointer_count(self) -> int:
        """The number of relocations that the dynamic loader applies."""
        return sum(
            relocation.type == self.machine.pointer
            for relocation in (*self.got.relocations, *self.variables.relocations)
        )

    def apply_relocations(self) -> list[Relocation]:
        """Applies the static relocations after layout. Returns the dynamic ones, with addresses as their offsets."""
        values: dict[int, int] = {}
        stubs, dynamic, pointer_field = (
            set(self._stubs.values()),
            [],
            create_data_field(self.encoding.word_size, checked=False),
        )
        for section in (self.constants, self.code, self.got, self.variables):
            for relocation in sorted(
                section.relocations, key=lambda relocation: relocation.type in self.machine.deferred
            ):
                symbol, rule = relocation.symbol, self.machine.rules.get(relocation.type)
                site_address, order = section.address + relocation.offset, self.encoding.byte_order
                site = Site(section.data, relocation.offset, order, site_address, symbol.address, self._toc.address,
                            symbol.other, symbol in stubs, values)  # fmt: skip
                site.target += (
                    (rule.field if rule else pointer_field).extract(site)
                    if relocation.addend is None
                    else relocation.addend
                )
                if rule is None:
                    pointer_field.insert(site, site.target)
                    type = self.machine.dynamic_relative if symbol.section else self.machine.dynamic_import
                    dynamic.append(Relocation(site_address, type, symbol, site.target))
                    continue
                values[site_address] = rule.formula(site)
                rule.field.insert(site, values[site_address])
                if rule.fixup:
                    rule.fixup(site)
        return dynamic

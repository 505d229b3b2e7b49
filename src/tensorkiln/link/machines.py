"""Each processor's relocations, by the numbers and names of its ELF ABI."""

from tensorkiln.link.relocation import Field, Machine, Rule, Site, compute_absolute, compute_relative, create_data_field


def _encode_instructions(*words: int) -> bytes:
    return b"".join(word.to_bytes(4, "little") for word in words)


X86_64 = Machine(
    family="x86_64",
    rules={
        2: Rule("PC32", compute_relative, create_data_field(4)),
        4: Rule("PLT32", compute_relative, create_data_field(4), "stub"),
        9: Rule("GOTPCREL", compute_relative, create_data_field(4), "got"),
        24: Rule("PC64", compute_relative, create_data_field(8)),
        41: Rule("GOTPCRELX", compute_relative, create_data_field(4), "got"),
        42: Rule("REX_GOTPCRELX", compute_relative, create_data_field(4), "got"),
    },
    pointer=1,
    dynamic_relative=8,
    dynamic_import=6,
    stub=bytes.fromhex("ff25 00000000 cccc"),  # jmp *slot(%rip)
    stub_relocations=((2, 2, -4),),
)


def _compute_page_delta(site: Site) -> int:
    return (site.target & ~0xFFF) - (site.address & ~0xFFF)


def _create_scaled_offset_field(shift: int) -> Field:
    return Field(4, ((shift, 12 - shift, 10),), alignment=1 << shift)


def _avoid_erratum_843419(site: Site) -> None:
    """Cortex-A53 can miscompute an ADRP in the last two words of a page. Replaces it with an ADR if in range."""
    distance = (site.target & ~0xFFF) - site.address
    if site.address & 0xFFF >= 0xFF8 and abs(distance) < 1 << 20:
        site.write(4, site.read(4) & ~(1 << 31))
        _ADR.insert(site, distance)


_ADR = Field(4, ((0, 2, 29), (2, 19, 5)), 21)
_ADRP = Field(4, ((12, 2, 29), (14, 19, 5)), 33)
_BRANCH_26 = Field(4, ((2, 26, 0),), 28, 4)

AARCH64 = Machine(
    family="aarch64",
    rules={
        260: Rule("PREL64", compute_relative, create_data_field(8)),
        261: Rule("PREL32", compute_relative, create_data_field(4)),
        274: Rule("ADR_PREL_LO21", compute_relative, _ADR),
        275: Rule("ADR_PREL_PG_HI21", _compute_page_delta, _ADRP, fixup=_avoid_erratum_843419),
        277: Rule("ADD_ABS_LO12_NC", compute_absolute, _create_scaled_offset_field(0)),
        278: Rule("LDST8_ABS_LO12_NC", compute_absolute, _create_scaled_offset_field(0)),
        282: Rule("JUMP26", compute_relative, _BRANCH_26, "stub"),
        283: Rule("CALL26", compute_relative, _BRANCH_26, "stub"),
        284: Rule("LDST16_ABS_LO12_NC", compute_absolute, _create_scaled_offset_field(1)),
        285: Rule("LDST32_ABS_LO12_NC", compute_absolute, _create_scaled_offset_field(2)),
        286: Rule("LDST64_ABS_LO12_NC", compute_absolute, _create_scaled_offset_field(3)),
        299: Rule("LDST128_ABS_LO12_NC", compute_absolute, _create_scaled_offset_field(4)),
        311: Rule("ADR_GOT_PAGE", _compute_page_delta, _ADRP, "got", _avoid_erratum_843419),
        312: Rule("LD64_GOT_LO12_NC", compute_absolute, _create_scaled_offset_field(3), "got"),
    },
    pointer=257,
    dynamic_relative=1027,
    dynamic_import=1025,
    stub=_encode_instructions(0x90000010, 0xF9400211, 0xD61F0220),  # adrp x16, slot; ldr x17, [x16, :lo12:slot]; br x17
    stub_relocations=((0, 275, 0), (4, 286, 0)),
    page_size=0x10000,
)

_BRANCH_24 = Field(4, ((2, 24, 0),), 26, 4)

ARM = Machine(
    family="armv7",
    rules={
        3: Rule("REL32", compute_relative, create_data_field(4)),
        28: Rule("CALL", compute_relative, _BRANCH_24, "stub"),
        29: Rule("JUMP24", compute_relative, _BRANCH_24, "stub"),
        96: Rule("GOT_PREL", compute_relative, create_data_field(4), "got"),
    },
    pointer=2,
    dynamic_relative=23,
    dynamic_import=21,
    stub=_encode_instructions(
        0xE59FC004, 0xE08CC00F, 0xE59CF000, 0
    ),  # ldr ip, 1f; add ip, ip, pc; ldr pc, [ip]; 1: slot - .
    stub_relocations=((12, 3, 0),),
    page_size=0x10000,
    flags=0x400,  # EF_ARM_ABI_FLOAT_HARD
    record="rel",
)


def _compute_toc_offset(site: Site) -> int:
    return site.target - site.toc


def _compute_local_entry_offset(site: Site) -> int:
    """A caller with the same TOC skips the instructions that set it up."""
    return compute_relative(site) + ((1 << (site.symbol_other >> 5)) & ~3)


def _restore_toc(site: Site) -> None:
    """Replaces the nop after a call through a PLT stub with `ld r2, 24(r1)`."""
    if site.through_stub:
        site.write(4, 0xE8410018, skip=4)


_HIGH_16 = Field(2, ((16, 16, 0),), 32)
_LOW_16 = create_data_field(2, checked=False)

PPC64 = Machine(
    family="ppc64le",
    rules={
        10: Rule("REL24", _compute_local_entry_offset, Field(4, ((2, 24, 2),), 26, 4), "stub", _restore_toc),
        26: Rule("REL32", compute_relative, create_data_field(4)),
        44: Rule("REL64", compute_relative, create_data_field(8)),
        47: Rule("TOC16", _compute_toc_offset, create_data_field(2)),
        48: Rule("TOC16_LO", _compute_toc_offset, _LOW_16),
        50: Rule("TOC16_HA", lambda site: _compute_toc_offset(site) + 0x8000, _HIGH_16),
        63: Rule("TOC16_DS", _compute_toc_offset, Field(2, ((2, 14, 2),), 16, 4)),
        64: Rule("TOC16_LO_DS", _compute_toc_offset, Field(2, ((2, 14, 2),), None, 4)),
        250: Rule("REL16_LO", compute_relative, _LOW_16),
        252: Rule("REL16_HA", lambda site: compute_relative(site) + 0x8000, _HIGH_16),
    },
    pointer=38,
    dynamic_relative=22,
    dynamic_import=20,
    # std r2, 24(r1); addis r12, r2, slot@toc@ha; ld r12, slot@toc@l(r12); mtctr r12; bctr
    stub=_encode_instructions(0xF8410018, 0x3D820000, 0xE98C0000, 0x7D8903A6, 0x4E800420),
    stub_relocations=((4, 50, 0), (8, 64, 0)),
    page_size=0x10000,
)


def _compute_hi20_lo12(site: Site) -> int:
    """Returns the PC-relative offset, with its upper 20 bits rounded to compensate for the signed lower 12."""
    distance = compute_relative(site)
    return (distance + 0x800) & ~0xFFF | distance & 0xFFF


def _get_paired_hi20_value(site: Site) -> int:
    """The symbol of a low part labels the instruction that has the high part."""
    return site.applied_values[site.target]


_UPPER_20 = Field(4, ((12, 20, 12),), 32)
_AUIPC_PAIR = Field(8, ((12, 20, 12), (0, 12, 52)), 32)

RISCV64 = Machine(
    family="riscv64",
    rules={
        16: Rule("BRANCH", compute_relative, Field(4, ((1, 4, 8), (5, 6, 25), (11, 1, 7), (12, 1, 31)), 13, 2)),
        17: Rule(
            "JAL", compute_relative, Field(4, ((1, 10, 21), (11, 1, 20), (12, 8, 12), (20, 1, 31)), 21, 2), "stub"
        ),
        19: Rule("CALL_PLT", _compute_hi20_lo12, _AUIPC_PAIR, "stub"),
        20: Rule("GOT_HI20", _compute_hi20_lo12, _UPPER_20, "got"),
        23: Rule("PCREL_HI20", _compute_hi20_lo12, _UPPER_20),
        24: Rule("PCREL_LO12_I", _get_paired_hi20_value, Field(4, ((0, 12, 20),))),
        25: Rule("PCREL_LO12_S", _get_paired_hi20_value, Field(4, ((0, 5, 7), (5, 7, 25)))),
        35: Rule("ADD32", lambda site: site.read(4) + site.target, create_data_field(4, checked=False)),
        39: Rule("SUB32", lambda site: site.read(4) - site.target, create_data_field(4, checked=False)),
        57: Rule("32_PCREL", compute_relative, create_data_field(4)),
    },
    pointer=2,
    dynamic_relative=3,
    dynamic_import=2,
    stub=_encode_instructions(0x00000E17, 0x000E3E03, 0x000E0067),  # auipc t3, slot; ld t3, slot(t3); jr t3
    stub_relocations=((0, 19, 0),),
    ignored=frozenset({43, 51}),  # ALIGN, RELAX
    deferred=frozenset({24, 25}),
)

S390X = Machine(
    family="s390x",
    rules={
        5: Rule("PC32", compute_relative, create_data_field(4)),
        19: Rule("PC32DBL", compute_relative, create_data_field(4, shift=1)),
        20: Rule("PLT32DBL", compute_relative, create_data_field(4, shift=1), "stub"),
        23: Rule("PC64", compute_relative, create_data_field(8)),
        26: Rule("GOTENT", compute_relative, create_data_field(4, shift=1), "got"),
    },
    pointer=22,
    dynamic_relative=12,
    dynamic_import=10,
    stub=bytes.fromhex("c418 00000000 07f1"),  # lgrl %r1, slot; br %r1
    stub_relocations=((2, 19, 2),),
)

MACHINES = {62: X86_64, 183: AARCH64, 40: ARM, 21: PPC64, 243: RISCV64, 22: S390X}  # by the header's `machine`

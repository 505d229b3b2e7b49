"""The linker's output, checked with pyelftools. The tests that run it are in tests/codegen/runtime."""

import io

import pytest
from elftools.elf.elffile import ELFFile
from support.c_programs import TOOLCHAINS
from support.programs import create_counting_program

from tensorkiln import UnsupportedError
from tensorkiln.backends.cpu import targets
from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.codegen.program import Program
from tensorkiln.codegen.runtime import c_api
from tensorkiln.compiler.artifacts import emit_shared_library
from tensorkiln.compiler.object_code import emit_single_object
from tensorkiln.dialects import func
from tensorkiln.dialects.kernel import k
from tensorkiln.link.machines import AARCH64, MACHINES
from tensorkiln.link.relocation import Site
from tensorkiln.link.shared import link_shared_library


def link_library(target):
    program = create_counting_program(targets.get_target(target))
    return b"".join(emit_shared_library(program, c_api.add_runtime(program, "m", {"m_run": "entry"}), "m.so"))


@pytest.mark.parametrize("target", TOOLCHAINS)
def test_segments_symbols_and_imports(target):
    content = link_library(target)
    assert content == link_library(target)
    library = ELFFile(io.BytesIO(content))
    loads = list(library.iter_segments("PT_LOAD"))
    assert [segment["p_flags"] for segment in loads] == [4, 5, 6, 4]
    assert all((segment["p_vaddr"] - segment["p_offset"]) % segment["p_align"] == 0 for segment in loads)
    assert [segment["p_flags"] for segment in library.iter_segments("PT_GNU_STACK")] == [6]

    dynamic = library.get_section_by_name(".dynamic")
    assert [tag.needed for tag in dynamic.iter_tags("DT_NEEDED")] == ["libc.so.6"]
    exported = {s.name for s in library.get_section_by_name(".dynsym").iter_symbols() if s["st_shndx"] != "SHN_UNDEF"}
    assert exported == {"m_create", "m_destroy", "m_init", "m_reset", "m_run"}
    (kernel,) = library.get_section_by_name(".symtab").get_symbol_by_name("add_weights")
    assert (kernel["st_info"]["type"], kernel["st_size"] > 0) == ("STT_FUNC", True)


def test_an_arm_library_declares_its_float_abi():
    assert ELFFile(io.BytesIO(link_library("armv7-linux")))["e_flags"] == 0x05000400  # EABI 5, hard float


def test_an_import_outside_the_list_is_an_error():
    with k.function(code := func.create_module(), "f", (), exported=True):
        k.call("system")
    with pytest.raises(UnsupportedError, match="needs system"):
        link_shared_library([emit_single_object(Program(CpuBackend(targets.get_target("x86_64-linux")), code))], {})


def create_site(data, address=0, target=0):
    return Site(data, 0, "little", address, target, toc=0, symbol_other=0, through_stub=False, applied_values={})


@pytest.mark.parametrize("machine", MACHINES.values(), ids=lambda machine: machine.family)
def test_fields_accept_exactly_their_range(machine):
    for field in (rule.field for rule in machine.rules.values() if rule.field.range_bits):
        step, limit = 1 << min(source for source, _, _ in field.bit_ranges), 1 << field.range_bits - 1
        for value in (-limit, -step, 0, limit - step):
            field.insert(site := create_site(bytearray(b"\xa5" * 8)), value)
            assert field.extract(site) == value
        for value in (-limit - step, limit):
            with pytest.raises(UnsupportedError, match="does not fit"):
                field.insert(create_site(bytearray(8)), value)


def test_an_adrp_at_the_end_of_a_page_becomes_an_adr():
    rule, site = (
        AARCH64.rules[275],
        create_site(bytearray((0x90000003).to_bytes(4, "little")), address=0x1FFC, target=0x3010),
    )
    rule.field.insert(site, rule.formula(site))
    rule.fixup(site)
    assert site.read(4) == 0x10008023  # adr x3, .+0x1004

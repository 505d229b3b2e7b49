"""Emitting a program and its runtime in each output format. The blobs' bytes never pass through LLVM."""

from collections.abc import Callable

from tensorkiln.codegen.program import Program
from tensorkiln.codegen.runtime.core import Runtime
from tensorkiln.codegen.runtime.definitions import reserve_bytes
from tensorkiln.codegen.target import Target
from tensorkiln.compiler.object_code import emit_partitioned_objects, emit_single_object
from tensorkiln.link.archive import build_archive
from tensorkiln.link.machines import MACHINES
from tensorkiln.link.shared import link_shared_library
from tensorkiln.loader.files import Bytes


def get_exports(program: Program) -> list[str]:
    return [function["name"] for function in program.code.body if function["exported"]]


def emit_shared_library(program: Program, runtime: Runtime, name: str = "") -> list[Bytes]:
    blobs = {symbol: list(blob.iterate_chunks(program.target)) for symbol, blob in runtime.blobs.items()}
    return link_shared_library(emit_partitioned_objects(program, runtime.definitions), blobs, soname=name)


def emit_object_file(program: Program, runtime: Runtime, name: str = "") -> list[Bytes]:
    """LLVM reserves space for each blob, in the target's object format, and the blobs are then spliced in."""
    markers = {symbol: f"\x7fthe start of the blob {symbol}\x7f".encode() for symbol in runtime.blobs}
    reservations = [reserve_bytes(symbol, markers[symbol], blob.size) for symbol, blob in runtime.blobs.items()]
    code = emit_single_object(program, [*runtime.definitions, *reservations])
    chunks: list[Bytes] = []
    offset = 0
    for start, symbol in sorted((code.index(marker), symbol) for symbol, marker in markers.items()):
        chunks += [memoryview(code)[offset:start], *runtime.blobs[symbol].iterate_chunks(program.target)]
        offset = start + runtime.blobs[symbol].size
    return [*chunks, memoryview(code)[offset:]]


def emit_static_library(program: Program, runtime: Runtime, name: str = "") -> list[Bytes]:
    return build_archive(emit_object_file(program, runtime), get_exports(program))


EMITTERS: dict[str, Callable[[Program, Runtime, str], list[Bytes]]] = {
    ".so": emit_shared_library,
    ".a": emit_static_library,
    ".o": emit_object_file,
}


def get_output_suffixes(target: Target) -> list[str]:
    """Targets that the built-in linker does not support get only an object file, for an external linker."""
    is_linkable = any(machine.family == target.family.name for machine in MACHINES.values())
    return list(EMITTERS) if target.system == "linux" and is_linkable else [".o"]

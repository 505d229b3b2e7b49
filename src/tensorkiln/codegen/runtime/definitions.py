"""The symbols that the kernel dialect can reference but not define, as LLVM IR text."""

from typing import NamedTuple

from tensorkiln.loader.abi import ALIGNMENT


class Definition(NamedTuple):
    name: str
    text: str


def _format_byte_array(content: bytes) -> str:
    return f'[{len(content)} x i8] c"' + "".join(f"\\{byte:02X}" for byte in content) + '"'


def define_variable(name: str) -> Definition:
    return Definition(name, f'@"{name}" = global i64 0, align {ALIGNMENT}')


def define_machine_code(name: str, code: bytes) -> Definition:
    """A function without parameters that returns an i32."""
    return Definition(
        name, f'define i32 @"{name}"() naked nounwind prologue {_format_byte_array(code)} {{ unreachable }}'
    )


def reserve_bytes(name: str, marker: bytes, size: int) -> Definition:
    """Reserves at least `size` read-only bytes. `marker`, at their start, locates them in the object file.

    They are `externally_initialized` and never merged, or else LLVM would fold loads into the marker's bytes.
    """
    padding = f"[{max(size - len(marker), 0)} x i8]"
    content = f"<{{[{len(marker)} x i8], {padding}}}> <{{{_format_byte_array(marker)}, {padding} zeroinitializer}}>"
    used_list = f'@llvm.compiler.used = appending global [1 x ptr] [ptr @"{name}"], section "llvm.metadata"'
    return Definition(name, f'@"{name}" = externally_initialized constant {content}, align {ALIGNMENT}\n{used_list}')

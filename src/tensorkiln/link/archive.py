"""Writes a static library of one ELF object, in the System V `ar` format with a symbol index."""

from tensorkiln.errors import UnsupportedError
from tensorkiln.loader.files import Bytes

_MAGIC = b"!<arch>\n"
_HEADER_BYTES = 60


def _encode_member(name: str, chunks: list[Bytes]) -> list[Bytes]:
    if (size := sum(map(len, chunks))) >= 1 << 32:
        raise UnsupportedError(f"archive member size {size} exceeds the 4 GiB limit; write a .so file instead")
    header = f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{size:<10}`\n"  # no date and no owner
    return [header.encode(), *chunks, b"\n" * (size % 2)]


def build_archive(object_code: list[Bytes], exports: list[str]) -> list[Bytes]:
    names = b"".join(name.encode() + b"\0" for name in exports)
    index_bytes = 4 * (1 + len(exports)) + len(names)
    offset = len(_MAGIC) + _HEADER_BYTES + index_bytes + index_bytes % 2
    index = len(exports).to_bytes(4, "big") + offset.to_bytes(4, "big") * len(exports) + names
    return [_MAGIC, *_encode_member("/", [index]), *_encode_member("model.o/", object_code)]

"""Model format detection, with specific errors for files that are often mistaken for models."""

import codecs
import re

from tensorkiln.errors import ModelError
from tensorkiln.formats.mlir.jax_conventions import decode_export

_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_ZIP = rb"\0*PK\x03\x04"  # MediaPipe pads the start, to align the members
TENSORFLOW_TEXT = rb"(?:\s|#[^\r\n]*+)*+(saved_model_schema_version|meta_graphs|node|library|versions?)\s*[:{<]"
_TENSORFLOW_BINARY = (
    rb"\x0a%b\x0a%b[^\x00-\x1f]+\x12" % (_VARINT, _VARINT),  # a GraphDef's first node, its name, and its op
    rb"\x0a%b\x12%b\w+[\x0a\x1a\x22\x2a]" % (_VARINT, _VARINT),  # the same with the op first
    rb"\x12%b[\x0a\x12]|\x12\x00[\x0a\x22]" % _VARINT,  # a function library, or a SavedModel without a version
    rb"\x22[\x02-\x1f]\x08",  # a GraphDef's versions
    rb"\x08[\x00-\x02](\x12|\Z)",  # a SavedModel's schema version
)

# The tables are tried in this order.
_MAGIC_NUMBERS = {
    "tflite": rb"....TFL3",
    "keras": rb"PK\x03\x04.{26}(metadata\.json|config\.json|model\.weights\.h5)|\x89HDF",
}
_NON_MODEL_FILES = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page or XML, not a model",
    rb"\x1f\x8b\x08|BZh\d|\xfd7zXZ|.{257}ustar": "an archive; unpack it first",
    _ZIP + rb".{26}[^\0]*?data\.pkl": "a PyTorch model; export it as StableHLO or .tflite",
    _ZIP + rb".{26}([^\0]*?\.tflite|TF_LITE_)": (
        "a zip archive of .tflite models, such as a MediaPipe .task bundle; unpack it and load each model"
    ),
    rb"LITERTLM": "a LiteRT-LM bundle (.litertlm), which tensorkiln does not read; load the .tflite models in it",
    rb"GGUF": "a GGUF model, which tensorkiln does not read",
    rb".{4}\0{4}\{\s*\"": "a safetensors file, which holds weights but no model",
    rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": "an ONNX model, which tensorkiln does not read",
    rb"\x93NUMPY|\x89PNG|\xff\xd8\xff|RIFF|PK\x03\x04.{26}[^\0]*?\.npy": "data, not a model",
}
_SUFFIXES = {"tflite": (".tflite", ".lite"), "mlir": (".mlir",), "keras": (".keras",)}
_PREFIXES = {
    "mlir": rb"\s*(//|module\b|func\.func\b|\"\w+\.[\w.]+\"\(|[#!][\w.]+\s*=)|ML\xefR",
    "tensorflow": b"|".join(_TENSORFLOW_BINARY),
}
_HEAD_BYTES = 4096


def convert_to_utf8(content: bytes) -> bytes:
    """Converts UTF-16 to UTF-8 and strips the byte order mark. No binary format starts with one."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace").encode()
    return content.removeprefix(codecs.BOM_UTF8)


def detect_format(content: bytes, file_name: str) -> str:
    """Returns "tflite", "keras", "mlir" or "tensorflow"."""
    if not content:
        raise ModelError("the file is empty")

    def matches_prefix(pattern: bytes) -> bool:
        return re.match(pattern, content[:_HEAD_BYTES], re.DOTALL) is not None

    if by_magic := next((name for name, pattern in _MAGIC_NUMBERS.items() if matches_prefix(pattern)), None):
        return by_magic
    if decode_export(content):
        return "mlir"
    if non_model_pattern := next(filter(matches_prefix, _NON_MODEL_FILES), None):
        raise ModelError(f"the file is {_NON_MODEL_FILES[non_model_pattern]}")
    by_suffix = next((name for name, suffixes in _SUFFIXES.items() if file_name.lower().endswith(suffixes)), None)
    if by_suffix != "keras" and matches_prefix(_ZIP):
        raise ModelError("the file is a zip archive; unpack it first")
    if by_suffix:
        return by_suffix
    if re.match(TENSORFLOW_TEXT, content):  # leading comments may exceed _HEAD_BYTES, and may resemble MLIR aliases
        return "tensorflow"
    if by_prefix := next((name for name, pattern in _PREFIXES.items() if matches_prefix(pattern)), None):
        return by_prefix
    raise ModelError(
        f"unknown file format, starting with {content[:16]!r}; "
        "expected a .tflite file, a SavedModel, a GraphDef, MLIR or a Keras file"
    )


def reject_lfs_pointer(content: bytes, file_name: str) -> None:
    """Raises if `content` is a Git LFS pointer. Used for file types that have no magic number."""
    if content.startswith(pointer := b"version https://git-lfs"):
        raise ModelError(f"{file_name} is {_NON_MODEL_FILES[pointer]}")

"""JAX's calling convention, and the flatbuffer in which `jax.export` serializes a module."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.dialects import func
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.errors import ModelError
from tensorkiln.formats.mlir.bytecode.cursor import MAGIC
from tensorkiln.ir import Operation, insert_into
from tensorkiln.ir.types import Scalar, Tensor

# The slots of the flatbuffer's root table.
_PLATFORMS_SLOT, _MODULE_SLOT, _RETAINED_ARGUMENTS_SLOT = 9, 13, 15
_MAX_PLATFORM_COUNT = 64


class Export(NamedTuple):
    bytecode: memoryview
    platforms: list[str]
    retained_argument_indices: tuple[int, ...]  # JAX drops the arguments that a function does not use


def decode_export(content: bytes | memoryview) -> Export | None:
    """Returns None if `content` is not an export. The flatbuffer has no identifier, so the module's magic is used."""
    data = memoryview(content)

    def read_integer(code: str, position: int) -> int:
        return int(struct.unpack_from(f"<{code}", data, position % 2**32)[0])

    def follow_vector(position: int) -> tuple[int, int]:
        position += read_integer("I", position)
        return position + 4, read_integer("I", position)

    def find_vector(slot: int) -> tuple[int, int]:
        """Returns the position of the vector's first element, and its length."""
        root = read_integer("I", 0)
        vtable, entry = root - read_integer("i", root), 4 + 2 * slot
        offset = read_integer("H", vtable + entry) if entry < read_integer("H", vtable) else 0
        return follow_vector(root + offset) if offset else (0, 0)

    def get_bytes(start: int, size: int) -> memoryview:
        return data[start : start + size]

    try:
        if (bytecode := get_bytes(*find_vector(_MODULE_SLOT)))[: len(MAGIC)] != MAGIC:
            return None
        start, count = find_vector(_PLATFORMS_SLOT)
        names = [get_bytes(*follow_vector(start + 4 * index)) for index in range(min(count, _MAX_PLATFORM_COUNT))]
        start, count = find_vector(_RETAINED_ARGUMENTS_SLOT)
        retained_indices = struct.unpack_from(f"<{count}H", data, start)
    except struct.error:
        return None
    return Export(bytecode, [str(name, "ascii", "replace") for name in names], retained_indices)


def get_main(module: Operation) -> Operation:
    if (main := func.get_entry_points(module).get("main")) is None:
        raise ModelError("the JAX module has no public function @main")
    return main


def select_platform(main: Operation, platforms: Sequence[str]) -> None:
    """Binds a multi-platform module's first argument, the platform index, to the CPU's index (0 if absent)."""
    if len(platforms) < 2:
        return
    body, names = main.body, [str(name).lower() for name in platforms]
    match body.arguments[0].type if body.arguments else None:
        case Tensor((), Scalar(is_integer=True) as element):
            with insert_into(body, body.first, main.location):
                body.arguments.pop(0).replace_uses(hlo.constant(names.index("cpu") if "cpu" in names else 0, element))
        case other:
            raise main.make_error(f"its first argument must be the index of one of {len(names)} platforms, not {other}")
    if "arg_attrs" in main.attributes:
        main.attributes["arg_attrs"] = main["arg_attrs"][1:]
    func.update_type(main)


def reject_hoisted_constants(function: Operation) -> None:
    """Raises for `jax.const` arguments: large captured arrays that `jit(f).lower(...)` hoists without their values."""
    pairs = zip(function.body.arguments, function.attributes.get("arg_attrs", ()), strict=False)
    if types := [argument.type for argument, attributes in pairs if attributes.get("jax.const") is True]:
        raise ModelError(
            f"the module lacks the values of {len(types)} constants (the first is a {types[0]}), which JAX made "
            f"`jax.const` arguments of @{function['sym_name']}; "
            "save `jax.export.export(jax.jit(f))(x).mlir_module_serialized` instead"
        )

"""Reads MLIR text or bytecode as a model: a module whose entry points name their inputs and outputs."""

from typing import Any

from tensorkiln.dialects import func
from tensorkiln.formats.mlir import jax_conventions
from tensorkiln.formats.mlir.bytecode.cursor import MAGIC
from tensorkiln.formats.mlir.bytecode.parser import parse_bytecode
from tensorkiln.formats.mlir.parser import parse_module
from tensorkiln.formats.mlir.sanitize import sanitize_module
from tensorkiln.ir import Operation, create_op, insert_before


def read_model(data: bytes | memoryview, file: str) -> Operation:
    """`data` is text, bytecode, or a serialized `jax.export` artifact."""
    export = jax_conventions.decode_export(data)
    module = read_module(export.bytecode if export else data, file)
    if export:
        main = jax_conventions.get_main(module)
        jax_conventions.select_platform(main, export.platforms)
        main.attributes["tk.inputs"] = tuple(f"arg{index}" for index in export.retained_argument_indices)
    for function in func.get_entry_points(module).values():
        jax_conventions.reject_hoisted_constants(function)
        type = function["function_type"]
        _assign_names(function, "inputs", "arg_attrs", len(type.inputs))
        _assign_names(function, "outputs", "res_attrs", len(type.results))
    return module


def read_module(data: bytes | memoryview, file: str) -> Operation:
    """Parses text or bytecode, and prepares the module for passes."""
    is_bytecode = data[: len(MAGIC)] == MAGIC
    module = parse_bytecode(data) if is_bytecode else parse_module(str(data, "utf-8", "surrogateescape"), file)
    prepare_for_passes(module)
    sanitize_module(module)
    return module


def prepare_for_passes(module: Operation) -> list[Operation]:
    """Rejects regions that passes do not support. Detaches and returns the functions that have no body."""
    for op in list(module.walk()):
        if (
            op.name == "stablehlo.return" and op.parent and op.parent.name == "func.func"
        ):  # JAX emits this in comparators
            op.parent.attributes["sym_visibility"] = "private"
            with insert_before(op):
                create_op("func.return", op.operands, ())
            op.erase()
    for op in module.walk():
        _check_regions(op)
    return [function.detach() for function in func.get_functions(module).values() if not function.regions[0].blocks]


def _check_regions(op: Operation) -> None:
    for region in op.regions:
        if len(region.blocks) > 1:
            raise op.make_unsupported_error("a region of several blocks")
        if op.name == "func.func" and not region.blocks:
            continue
        last = region.block.last if region.blocks else None
        if op.dialect in ("func", "stablehlo") and (last is None or last.name != f"{op.dialect}.return"):
            raise op.make_error("its region must end with a return")


def _assign_names(function: Operation, direction: str, attribute_key: str, count: int) -> None:
    """Sets `tk.{direction}` from, in priority order: its current value, the SavedModel signature, the node names."""
    paths = (entry.get("tf_saved_model.index_path") for entry in function.attributes.get(attribute_key, ()))
    nodes = function.attributes.get("tf.entry_function")
    node_names = nodes.get(direction) if isinstance(nodes, dict) else None
    candidates = (
        function.attributes.pop(f"tk.{direction}", None),
        tuple(".".join(map(str, path)) for path in paths if isinstance(path, tuple)),
        tuple(name.strip() for name in node_names.split(",")) if isinstance(node_names, str) else None,
    )
    if names := next((names for names in candidates if _is_valid_name_list(names, count)), None):
        function.attributes[f"tk.{direction}"] = names


def _is_valid_name_list(names: Any, count: int) -> bool:
    is_text = isinstance(names, tuple) and all(isinstance(name, str) and name for name in names)
    return is_text and len(set(names)) == len(names) == count

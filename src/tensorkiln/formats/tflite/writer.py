"""Exports a module of `tfl` ops as a .tflite file, preserving the attributes that `reader` documents."""

import io
import zipfile
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tensorkiln.dialects import func, tfl
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.tflite.buffers import Buffers
from tensorkiln.formats.tflite.decoding import Record
from tensorkiln.formats.tflite.encoding import encode_model
from tensorkiln.formats.tflite.schema import BUILTIN_OF, ELEMENTS, UNIONS, VERSION
from tensorkiln.formats.tflite.subgraphs import isolate_regions
from tensorkiln.formats.tflite.versions import get_min_version
from tensorkiln.ir import Block, Operation, Trait, Value
from tensorkiln.ir.types import NONE, Array, Quantized, Shape, Tensor, get_storage_type, get_tensor_type

DEFAULT_SIGNATURE = "serving_default"
LAST_SHORT_CODE = 127  # old runtimes read a one-byte op code; this value redirects to `builtin_code`
STOCK_CUSTOM_OPS = ("TFLite_Detection_PostProcess", "AudioSpectrogram", "Mfcc")
STALE_METADATA = ("min_runtime_version", "CONVERSION_METADATA", "OfflineMemoryAllocation", "model_control_dependencies",
                  "debug_metadata", "keep_stablehlo_constant", "reduced_precision_support")  # fmt: skip
_BUILTIN_ALIASES = {"tfl.basic_lstm": "tfl.lstm"}


def write_model(module: Operation) -> bytes:
    require_supported_ops(module)
    module = module.clone({})
    isolate_regions(module)
    content = encode_model(_Writer(module).build_model())
    return _append_archive(content, archive) if (archive := module.attributes.get("tfl.appendix")) else content


def require_supported_ops(module: Operation, exempt: Collection[str] = ()) -> None:
    """Raises for unsupported ops. `tf` ops with unranked operands are not listed: their producers are the cause."""
    if not (unsupported_ops := [op for op in module.body.walk() if not (_is_writable(op) or op.name in exempt)]):
        return
    causes = [
        op for op in unsupported_ops if op.dialect != "tf" or all(x.partial_shape is not None for x in op.operands)
    ]
    names = ascii(", ".join(sorted(set(map(_get_op_name, causes or unsupported_ops)))))[1:-1]
    has_dynamic_dimension = any(
        op.dialect == "tf" and None in (x.partial_shape or ())[1:] for op in causes for x in op.operands
    )
    raise UnsupportedError(
        f"stock LiteRT has no op for {names}" + "; static shapes (--shape) may help" * has_dynamic_dimension
    )


def _get_signature_key(function: Operation) -> str:
    """Returns the function's name, or DEFAULT_SIGNATURE for a `main` whose source model named no signature."""
    is_named = function["sym_name"] != "main" or function.attributes.get("tfl.has_signature")
    is_default_unused = DEFAULT_SIGNATURE not in func.get_entry_points(func.get_module(function))
    return DEFAULT_SIGNATURE if is_default_unused and not is_named else str(function["sym_name"])


def _get_op_name(op: Operation) -> str:
    return str(op["custom_code"]) if op.name == "tfl.custom" else op.name


def _is_tensor(op: Operation) -> bool:
    """Whether the op becomes a tensor, or nothing, rather than an operator."""
    is_variable = op.name in ("tk.state", "tk.read_state") and bool(op.attributes.get("is_variable"))
    return (
        is_variable or Trait.CONSTANT in op.definition.traits or op.name in ("tfl.no_value", "tfl.yield", "func.return")
    )


def _is_writable(op: Operation) -> bool:
    if op.name == "tfl.custom":
        return op["custom_code"] in STOCK_CUSTOM_OPS
    is_builtin = (
        op.dialect == "tfl" and _BUILTIN_ALIASES.get(op.name, op.name) in BUILTIN_OF and bool(op.definition.name)
    )
    return is_builtin or _is_tensor(op) or op.name == "func.func"


def _append_archive(content: bytes, archive: bytes) -> bytes:
    """Appends `archive` to `content` entry by entry, since zip offsets are relative to the start of the file."""
    file = io.BytesIO(content)
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(file, "a") as target:
            for entry in source.infolist():
                target.writestr(entry, source.read(entry))
    except (zipfile.BadZipFile, NotImplementedError, RuntimeError, ValueError, EOFError) as error:
        raise UnsupportedError(f"the zip archive after the model cannot be copied: {error}") from None
    return file.getvalue()


class _Writer:
    def __init__(self, module: Operation) -> None:
        self.module = module
        self.buffers = Buffers()
        self.codes: dict[tuple[int, str | None], Record] = {}
        self.subgraphs: list[Record] = []
        self.indices: dict[Block, int] = {}
        self.pending: list[tuple[Block, str]] = []

    def build_model(self) -> Record:
        entries = sorted(func.get_entry_points(self.module).values(), key=lambda f: f.attributes.get("tfl.subgraph", 0))
        for function in entries:
            self.get_subgraph_index(function.body, function["sym_name"])
        for block, name in self.pending:  # a worklist: encoding a block appends its regions
            self.subgraphs.append(_Subgraph(self).build_record(block, name))
        metadata = [
            {"name": name, "buffer": self.buffers.intern_array(np.frombuffer(content, np.uint8))}
            for name, content in self.module.attributes.get("tfl.metadata", {}).items()
            if name not in STALE_METADATA
        ]
        return {
            "version": VERSION,
            "description": self.module.attributes.get("tfl.description") or "Converted by tensorkiln",
            "operator_codes": list(self.codes.values()),
            "signature_defs": [
                self.build_signature(function) for function in func.get_entry_points(self.module).values()
            ],
            "subgraphs": self.subgraphs,
            "buffers": self.buffers.records,
            "metadata": metadata,
        }

    def get_subgraph_index(self, block: Block, name: str) -> int:
        if block not in self.indices:
            self.indices[block] = len(self.pending)
            self.pending.append((block, name))
        return self.indices[block]

    def build_signature(self, function: Operation) -> Record:
        """Returns the SignatureDef. Also sets the input and output tensor names, and the default input shapes."""
        index = self.indices[function.body]
        graph, record = self.subgraphs[index], {"signature_key": _get_signature_key(function), "subgraph_index": index}
        for direction, names in (
            ("input", func.get_input_names(function)),
            ("output", func.get_output_names(function)),
        ):
            tensors = graph[f"{direction}s"]
            record[f"{direction}s"] = [
                {"name": name, "tensor_index": i} for name, i in zip(names, tensors, strict=True)
            ]
            for name, i in zip(function.attributes.get(f"tfl.{direction}_names", names), tensors, strict=True):
                graph["tensors"][i]["name"] = name
        for shape, i in zip(function.attributes.get("tk.default_shapes", ()), graph["inputs"], strict=False):
            tensor = graph["tensors"][i]
            if shape and len(shape) == len(tensor.get("shape_signature", ())):
                tensor["shape"] = [
                    n if dimension < 0 else dimension
                    for n, dimension in zip(shape, tensor["shape_signature"], strict=True)
                ]
        return record

    def get_opcode_index(self, op: Operation) -> int:
        """Returns the operator code index. All uses of an op share the highest version that any of them requires."""
        code = BUILTIN_OF[_BUILTIN_ALIASES.get(op.name, op.name)].code
        key = code, op.attributes.get("custom_code")
        new_record = {
            "builtin_code": code,
            "deprecated_builtin_code": min(code, LAST_SHORT_CODE),
            "custom_code": key[1],
        }
        record = self.codes.setdefault(key, new_record)
        record["version"] = max(record.get("version", 1), get_min_version(op))
        return list(self.codes).index(key)


class _Subgraph:
    def __init__(self, writer: _Writer) -> None:
        self.writer = writer
        self.tensors: list[Record] = []
        self.indices: dict[object, int] = {}  # by value, by a variable's name or by a constant's buffer and type

    def build_record(self, block: Block, name: str) -> Record:
        return {
            "name": name,
            "inputs": self.get_tensor_indices(block.arguments),
            "operators": [self.build_operator(op) for op in block if not _is_tensor(op)],
            "outputs": self.get_tensor_indices(block.terminator.operands),
            "tensors": self.tensors,
        }

    def get_tensor_indices(self, values: Sequence[Value]) -> list[int]:
        return [-1 if value.type == NONE else self.get_tensor_index(value) for value in values]

    def get_tensor_index(self, value: Value) -> int:
        key: object = value
        fields: Record = {}
        if (array := value.constant) is not None:
            fields["buffer"] = self.writer.buffers.intern_array(array)
            key = fields["buffer"], value.type
        elif read := value.get_defining_op("tk.read_state"):
            key, fields["is_variable"] = read["name"], True
        if key not in self.indices:
            location = value.op.location if value.op else None
            name = (location.parts or (location,))[0].name if location else ""
            self.indices[key] = self.add_tensor(value.type, name=name, **fields)
        return self.indices[key]

    def add_tensor(self, type: Any, name: str = "", **fields: Any) -> int:
        element = (get_storage_type(type.element) or type.element) if isinstance(type, Tensor) else None
        if element not in ELEMENTS:
            raise UnsupportedError(f"a .tflite file cannot hold a {type}")
        shape = type.shape or ()
        tensor = {"name": name, "type": element, "shape": [1 if n is None else n for n in shape], **fields}
        tensor["has_rank"] = type.shape is not None
        if None in shape:
            tensor["shape_signature"] = [-1 if n is None else n for n in shape]
        if isinstance(type.element, Quantized):
            tensor["quantization"] = self.build_quantization(type.element, tensor["shape"])
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def build_quantization(self, element: Quantized, shape: Shape) -> Record:
        if not element.blocks:
            scales, zero_points = element.scales.reshape(-1), element.zero_points.reshape(-1)
            return {"scale": scales, "zero_point": zero_points, "quantized_dimension": element.axis}
        sizes = [extent // count for extent, count in zip(shape, element.scales.shape, strict=True)]
        float16_scales = element.scales.astype(np.float16)
        scheme = {
            "table": "BlockwiseQuantization",
            "scales": self.add_constant(
                float16_scales if np.array_equal(float16_scales, element.scales) else element.scales.astype("f")
            ),
            "zero_points": self.add_constant(element.zero_points.astype(np.int32)) if element.zero_points.any() else -1,
            "block_size": sizes[-1],
            "block_shape": sizes if set(sizes[:-1]) - {1} else None,
        }
        return {"details": scheme}

    def add_constant(self, array: Array) -> int:
        return self.add_tensor(get_tensor_type(array), buffer=self.writer.buffers.intern_array(array))

    def build_operator(self, op: Operation) -> Record:
        operands = [*op.operands]
        if op.name in ("tfl.transpose_conv", "tfl.conv_3d", "tfl.conv_3d_transpose") and operands[-1].type == NONE:
            operands.pop()
        record: Record = {
            "opcode_index": self.writer.get_opcode_index(op),
            "inputs": self.get_tensor_indices(operands),
            "outputs": self.get_tensor_indices(op.results),
            "custom_options": op.attributes.get("custom_option") or None,
        }
        if table := BUILTIN_OF[_BUILTIN_ALIASES.get(op.name, op.name)].options:
            union = "builtin_options" if table in UNIONS["Options"] else "builtin_options_2"
            record[union] = None if op.name == "tfl.reshape" else {**self.build_options(op), "table": table}
        named_intermediates = [op.attributes[name] for name in tfl.INTERMEDIATES if op.attributes.get(name)]
        if intermediates := op.attributes.get("intermediates", named_intermediates):
            record["intermediates"] = [self.add_tensor(type) for type in intermediates]
        return record

    def build_options(self, op: Operation) -> Record:
        """Returns the op's attributes, plus the option fields derived from its types, operands and regions."""
        options = {name: op[name] for name in op.definition.attributes}
        if op.name in _DERIVED_OPTIONS:
            options.update(_DERIVED_OPTIONS[op.name](op))
        for role, region in zip(_REGION_ROLES.get(op.name, ()), op.regions, strict=False):
            name = f"{op.name[4:]}_{role}_{len(self.writer.pending)}"
            options[f"{role}_subgraph_index"] = self.writer.get_subgraph_index(region.block, name)
        if op.name == "tfl.call_once":
            function = func.resolve_symbol(op, op["session_init_function"])
            options["init_subgraph_index"] = self.writer.get_subgraph_index(function.body, function["sym_name"])
        return options


_REGION_ROLES = {"tfl.while": ("cond", "body"), "tfl.if": ("then", "else")}
_DERIVED_OPTIONS: dict[str, Callable[[Operation], Record]] = {
    "tfl.arg_max": lambda op: {"output_type": op.result.scalar},
    "tfl.arg_min": lambda op: {"output_type": op.result.scalar},
    "tfl.cast": lambda op: {"in_data_type": op.operands[0].scalar, "out_data_type": op.result.scalar},
    "tfl.pack": lambda op: {"values_count": len(op.operands)},
    "tfl.shape": lambda op: {"out_type": op.result.scalar},
    "tfl.split_v": lambda op: {"num_splits": len(op.results)},
    "tfl.unique": lambda op: {"idx_out_type": op.results[1].scalar},
    "tfl.unpack": lambda op: {"num": len(op.results)},
}

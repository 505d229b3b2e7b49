"""Imports a .tflite file as a module of `tfl` ops.

Each signature is a public function with the inputs and outputs of its subgraph, in the subgraph's order. The first
subgraph is `main` if no signature names it. Information specific to the file format is stored in attributes:

    module      tfl.description, tfl.metadata (name to bytes), tfl.appendix (a zip archive after the model)
    function    tfl.subgraph, tfl.input_names and tfl.output_names (of the tensors), tfl.has_signature,
                tk.default_shapes (the input shapes that the file stores: the defaults of dynamic dimensions)
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.dialects import func, tfl
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.tflite import options
from tensorkiln.formats.tflite.decoding import Record, make_corruption_error
from tensorkiln.formats.tflite.schema import VERSION
from tensorkiln.formats.tflite.tensors import File, get_entry
from tensorkiln.ir import (
    OPS,
    Location,
    Operation,
    Region,
    Symbol,
    Value,
    build_region,
    build_value,
    create_op,
    insert_into,
    verify,
)
from tensorkiln.ir.builder import INSERTION_POINT
from tensorkiln.ir.limits import MAX_NESTING_DEPTH, check_tensor, raise_recursion_limit
from tensorkiln.ir.types import F16, F32, I8, I32, Array, Quantized, Tensor, get_storage_type

MAX_OP_EXPANSION = 64  # bounds imported ops / ops in the file: each use of a subgraph is a copy


def read_model(data: bytes | memoryview, exposed: Sequence[int] = ()) -> Operation:
    """`exposed` lists tensors of the first subgraph to return after its outputs."""
    return _read_module(File(data), exposed, None)


def read_signature(data: bytes | memoryview, key: str | None) -> tuple[Operation, list[str]]:
    """Returns a module that defines the signature `key` (default: the first), and all of the file's signature keys.

    The module also defines each other signature that is supported, since signatures may share state.
    """
    file = File(data)
    keys = list(get_entry_signatures(file.model))
    return _read_module(file, (), keys[0] if key is None else key), keys


def _read_module(file: File, exposed: Sequence[int], required_key: str | None) -> Operation:
    """With a `required_key`, other signatures that are unsupported are omitted."""
    model = file.model
    if model["version"] != VERSION:
        raise UnsupportedError(f"the .tflite file has schema version {model['version']}, not {VERSION}")
    raise_recursion_limit()
    reader = _Reader(file)
    reader.module.attributes.update({
        "tfl.description": model["description"],
        "tfl.metadata": {item["name"]: bytes(file.get_buffer(item["buffer"])) for item in model["metadata"]},
        "tfl.appendix": _find_appended_zip(file.data),
    })  # fmt: skip
    for key, signature in get_entry_signatures(model).items():
        try:
            reader.add_entry_point(key, signature, () if signature["subgraph_index"] else exposed)
        except UnsupportedError:
            if required_key in (None, key):
                raise
            reader.subgraph_stack.clear()
    if any(op.dialect == "stablehlo" for op in reader.module.walk()):
        verify(reader.module)  # lowering assumes that their types are valid
    return reader.module


def get_entry_signatures(model: Record) -> dict[str, Record]:
    """Maps function names to the file's signatures, adding one for the first subgraph if it has none."""
    signatures = {item["signature_key"] or "main": item for item in model["signature_defs"]}
    if all(item["subgraph_index"] for item in signatures.values()):
        signatures[_make_unique_name("main", list(signatures))] = {"subgraph_index": 0, "inputs": (), "outputs": ()}
    return signatures


def get_returned_tensors(graph: Record, signature: Record) -> list[int]:
    """Returns the subgraph's output indices, followed by any other outputs that `signature` names."""
    tensors, unnamed = list(graph["outputs"]), list(graph["outputs"])
    for item in signature["outputs"]:
        if item["tensor_index"] in unnamed:
            unnamed.remove(item["tensor_index"])
        else:
            tensors.append(item["tensor_index"])
    return tensors


def get_state_name(subgraph: int, tensor: int) -> str:
    """Returns the state variable name of an `is_variable` tensor."""
    return f"tensor {tensor} of subgraph {subgraph}"


def _make_unique_name(name: str, used_names: Sequence[str]) -> str:
    return (
        name
        if name not in used_names
        else next(f"{name}_{n}" for n in range(1, 1 << 62) if f"{name}_{n}" not in used_names)
    )


def _get_tensor_names(tensors: Sequence[int], graph: Record, named: Sequence[Record]) -> tuple[str, ...]:
    aliases: dict[int, list[str]] = {}
    for item in named:
        aliases.setdefault(item["tensor_index"], []).append(item["name"])
    names: list[str] = []
    for index in tensors:
        name = aliases[index].pop(0) if aliases.get(index) else graph["tensors"][index]["name"]
        names.append(_make_unique_name(name or f"tensor_{index}", names))
    return tuple(names)


def _find_appended_zip(data: memoryview) -> bytes:
    """Returns the zip archive appended to `data`, or b"". It is located through its end-of-central-directory record."""
    tail = max(0, len(data) - (1 << 16) - 22)
    if (end := bytes(data[tail:]).rfind(b"PK\5\6")) < 0 or (end := tail + end) + 22 > len(data):
        return b""
    size, offset = struct.unpack_from("<II", data, end + 12)
    directory = end - size
    if size < 46 or directory < 0 or bytes(data[directory : directory + 4]) != b"PK\1\2":
        return b""
    start = directory - offset + struct.unpack_from("<I", data, directory + 42)[0]
    return bytes(data[start:]) if start >= 0 and bytes(data[start : start + 4]) == b"PK\3\4" else b""


class _Reader:
    def __init__(self, file: File) -> None:
        self.file = file
        self.module = func.create_module()
        self.states: set[str] = set()
        self.functions: dict[int, Symbol] = {}
        self.subgraph_stack: list[int] = []
        self.remaining_op_budget = MAX_OP_EXPANSION * sum(
            len(graph["operators"]) + 1 for graph in file.model["subgraphs"]
        )

    def add_entry_point(self, key: str, signature: Record, exposed: Sequence[int]) -> None:
        index = signature["subgraph_index"]
        graph = self.file.get_subgraph(index)
        inputs, outputs = graph["inputs"], [*get_returned_tensors(graph, signature), *exposed]
        if any(item["tensor_index"] not in inputs for item in signature["inputs"]):
            raise make_corruption_error(f"the signature {key!r} names a tensor that is not a subgraph input")
        function = func.define_function(
            self.module, key, self.get_input_types(index), lambda *x: self.import_subgraph(index, x, outputs)
        )
        function.attributes.update({
            "tk.inputs": _get_tensor_names(inputs, graph, signature["inputs"]),
            "tk.outputs": _get_tensor_names(outputs, graph, signature["outputs"]),
            "tk.default_shapes": tuple(tuple(map(abs, graph["tensors"][i]["shape"])) for i in inputs),
            "tfl.subgraph": index,
            "tfl.has_signature": "signature_key" in signature,
            "tfl.input_names": tuple(graph["tensors"][i]["name"] for i in inputs),
            "tfl.output_names": tuple(graph["tensors"][i]["name"] for i in outputs),
        })  # fmt: skip

    def get_input_types(self, index: int) -> list[Tensor]:
        graph = self.file.get_subgraph(index)
        return [self.file.get_type(get_entry(graph["tensors"], i, "tensor"), graph) for i in graph["inputs"]]

    def import_function(self, index: int) -> Symbol:
        if index not in self.functions:
            name = _make_unique_name(f"subgraph_{index}", list(get_entry_signatures(self.file.model)))
            types = self.get_input_types(index)
            func.define_function(
                self.module, name, types, lambda *x: self.import_subgraph(index, x), sym_visibility="private"
            )
            self.functions[index] = Symbol(name)
        return self.functions[index]

    def import_region(self, index: int, terminator: str, captured: Sequence[Value] | None = None) -> Region:
        """Imports subgraph `index` as a region. Its inputs are `captured` if provided, else block arguments."""
        types = self.get_input_types(index) if captured is None else ()
        return build_region(types, lambda *arguments: self.import_subgraph(index, captured or arguments), terminator)

    def import_subgraph(
        self, index: int, arguments: Sequence[Value], outputs: Sequence[int] | None = None
    ) -> list[Value]:
        graph = self.file.get_subgraph(index)
        self.remaining_op_budget -= len(graph["operators"]) + 1
        if index in self.subgraph_stack or len(self.subgraph_stack) > MAX_NESTING_DEPTH or self.remaining_op_budget < 0:
            raise UnsupportedError(
                f"subgraph {index} is recursive, nested over {MAX_NESTING_DEPTH} deep or used too often"
            )
        if len(arguments) != len(graph["inputs"]):
            raise make_corruption_error(f"subgraph {index} takes {len(graph['inputs'])} inputs, not {len(arguments)}")
        self.subgraph_stack.append(index)
        scope = _Scope(self, index, dict(zip(graph["inputs"], arguments, strict=True)))
        for operator in graph["operators"]:
            scope.add_operator(operator)
        self.subgraph_stack.pop()
        return [scope.get_value(i) for i in (graph["outputs"] if outputs is None else outputs)]


class _Scope:
    """One instantiation of a subgraph, with the current value of each tensor."""

    def __init__(self, reader: _Reader, index: int, values: dict[int, Value]) -> None:
        self.reader, self.file, self.index, self.values = reader, reader.file, index, values
        self.graph = self.file.get_subgraph(index)

    def get_tensor(self, index: int) -> Record:
        tensor: Record = get_entry(self.graph["tensors"], index, "tensor")
        return tensor

    def get_type(self, index: int) -> Tensor:
        return self.file.get_type(self.get_tensor(index), self.graph)

    def get_value(self, index: int, may_be_scratch: bool = False) -> Value:
        if index in self.values:
            return self.values[index]
        tensor = self.get_tensor(index)
        element = self.file.get_element_type(tensor, self.graph)
        with insert_into(INSERTION_POINT.get().block, location=Location(tensor["name"])):
            if tensor["is_variable"]:
                return self.read_variable(index, Tensor(tensor["shape"], element))
            if (array := self.file.get_array(tensor)) is None:
                if 0 not in tensor["shape"] and not may_be_scratch:
                    raise make_corruption_error(f"the tensor {tensor['name']!r} is read, but has no value")
                array = _make_reset_value(Tensor(tensor["shape"], element))
            self.values[index] = tfl.constant(array, element)
        return self.values[index]

    def read_variable(self, index: int, type: Tensor, initial: Array | None = None) -> Value:
        name = get_state_name(self.index, index)
        if name not in self.reader.states:
            self.reader.states.add(name)
            attributes = {
                "name": name,
                "initial": _make_reset_value(type) if initial is None else initial,
                "is_variable": True,
            }
            self.reader.module.body.insert(Operation("tk.state", attributes=attributes), self.reader.module.body.first)
        return build_value("tk.read_state", type=type, name=name, is_variable=True)

    def try_initialize_variable(self, source: int, target: int) -> bool:
        """LiteRT dequantizes a constant only once, so this initializes the persistent state of a float16 LSTM."""
        if (
            not self.get_tensor(target)["is_variable"]
            or (array := self.file.get_array(self.get_tensor(source))) is None
        ):
            return False
        if array.dtype != F16.dtype or self.get_type(target) != Tensor(array.shape, F32):
            raise UnsupportedError(
                f"the state {self.get_tensor(target)['name']!r} starts from a {self.get_type(source)}"
            )
        self.read_variable(target, self.get_type(target), array.astype(np.float32))
        return True

    def add_operator(self, operator: Record) -> None:
        name, attributes, subgraphs = options.describe_operator(self.file, operator)
        inputs, outputs = operator["inputs"], operator["outputs"]
        if (
            name == "tfl.dequantize"
            and len(inputs) == len(outputs) == 1
            and self.try_initialize_variable(*inputs, *outputs)
        ):
            return
        location = Location(self.get_tensor(outputs[0])["name"] if outputs else "")
        with insert_into(
            INSERTION_POINT.get().block, location=location if location.name else Location(f"subgraph {self.index}")
        ):
            operands = [
                tfl.no_value() if index == -1 else self.get_value(index, name == "tfl.custom") for index in inputs
            ]
            regions: list[Region] = []
            if name == "tfl.reshape":
                operands[1:] = [_get_reshape_shape(operands[1:], attributes.pop("new_shape"))]
            elif name == "tfl.fully_connected" and any(i >= 0 and self.get_tensor(i)["sparsity"] for i in inputs[1:2]):
                attributes["has_sparse_filter"] = True  # LiteRT's sparse kernel rounds differently
            elif name == "tfl.call_once":
                attributes["session_init_function"] = self.reader.import_function(subgraphs[0])
            elif name == "stablehlo.composite":
                attributes["decomposition"] = self.reader.import_function(subgraphs[0])
            elif subgraphs:
                terminator = "tfl.yield" if name.startswith("tfl.") else "stablehlo.return"
                captured = operands[1:] if name in ("tfl.if", "stablehlo.case") else None
                regions = [self.reader.import_region(index, terminator, captured) for index in subgraphs]
                operands = operands if captured is None else operands[:1]
            if len(operator["intermediates"]) == len(tfl.INTERMEDIATES):
                attributes.update(zip(tfl.INTERMEDIATES, map(self.get_type, operator["intermediates"]), strict=True))
            elif operator["intermediates"]:
                attributes["intermediates"] = tuple(map(self.get_type, operator["intermediates"]))
            types = [self.get_type(index) for index in outputs]
            if name == "tfl.quantize" and types:
                attributes["qtype"] = types[0]
            op = create_op(name, _pad_operands(name, operands), types, attributes, regions)
        if not op.definition.accepts_operand_count(len(op.operands)):
            raise op.make_error(f"expected the inputs ({', '.join(op.definition.operands)}), not {len(inputs)}")
        self.values.update(zip(outputs, op.results, strict=True))


def _pad_operands(name: str, operands: list[Value]) -> list[Value]:
    """Pads `operands` with `no_value`, since a file may omit trailing optional operands."""
    declared = OPS[name].operands if name in OPS and name.startswith("tfl.") else ()
    missing = sum(operand[-1] != "*" for operand in declared) - len(operands)
    return operands + [tfl.no_value() for _ in range(missing)]


def _get_reshape_shape(operands: Sequence[Value], option: tuple[int, ...]) -> Value:
    """Returns RESHAPE's second input if it is a vector, and otherwise `option`, where legacy [0] means a scalar."""
    if operands and operands[0].partial_shape is not None and (operands[0].rank == 1 or not operands[0].op):
        return operands[0]
    return tfl.constant(() if option == (0,) else option, I32)


def _make_reset_value(type: Tensor) -> Any:
    """Returns a variable's reset value as in LiteRT: the zero point for int8, and 0 for other types."""
    stored, shape = get_storage_type(type.element), tuple(extent or 0 for extent in type.shape or ())
    if stored is None or min(shape, default=0) < 0:
        raise UnsupportedError(f"a {type} without data is not supported")
    check_tensor(type)
    zero = type.element.zero_point if isinstance(type.element, Quantized) and stored is I8 else 0
    return np.broadcast_to(np.array(zero).astype(stored.dtype), shape)

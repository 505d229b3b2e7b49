"""Writing GraphDefs, checkpoints and SavedModels without TensorFlow, and running them in the evaluator."""

import struct

import numpy as np

from tensorkiln import evaluate
from tensorkiln.compiler.lowering import lower_module
from tensorkiln.dialects import func
from tensorkiln.formats.tensorflow import checkpoint, read_model, schema

DTYPE_CODES = {"float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int64": 9, "bool": 10, "float16": 19, "object": 7}
DTYPE_CODES["void"], VARIANT = 21, np.dtype("V")
F32, I32, STRING = np.dtype("float32"), np.dtype("int32"), np.dtype(object)


class Shape(tuple):
    """An attribute that is a shape rather than a list of ints."""


class Function(str):
    """An attribute that names a function."""


def set_shape(proto, shape):
    proto.SetInParent()
    for extent in shape:
        proto.dim.add(size=-1 if extent is None else extent)


def set_attribute(proto, value):
    if isinstance(value, np.ndarray):
        proto.tensor.dtype = DTYPE_CODES[value.dtype.name]
        set_shape(proto.tensor.tensor_shape, value.shape)
        if value.dtype == STRING:
            proto.tensor.string_val.extend(value.flat)
        else:
            proto.tensor.tensor_content = value.tobytes()
    elif isinstance(value, Shape):
        set_shape(proto.shape, value)
    elif isinstance(value, Function):
        proto.func.name = value
    elif isinstance(value, np.dtype):
        proto.type = DTYPE_CODES[value.name]
    elif isinstance(value, list):
        proto.list.type.extend(DTYPE_CODES[dtype.name] for dtype in value)
    else:
        field = {bool: "b", int: "i", float: "f", str: "s"}[type(value)]
        setattr(proto, field, value.encode() if field == "s" else value)


class Graph:
    """`graph.Mul("x", "y", name="z")` adds a node and returns its name."""

    def __init__(self, nodes=None):
        self.proto = schema.get_message_class("GraphDef")(versions={"producer": 1000})
        self.nodes = self.proto.node if nodes is None else nodes

    def __getattr__(self, op):
        def add_node(*inputs, name=None, **attributes):
            node = self.nodes.add(name=name or f"{op}_{len(self.nodes)}", op=op, input=inputs)
            for key, value in attributes.items():
                set_attribute(node.attr[key], value)
            return node.name

        return add_node

    def const(self, value, dtype=F32, *controls):
        return self.Const(*controls, value=np.array(value, dtype), dtype=np.dtype(dtype))

    def input(self, name, shape, dtype=F32):
        return self.Placeholder(name=name, dtype=np.dtype(dtype), shape=Shape(shape))

    def add_function(self, name, inputs, outputs, body):
        """Adds a library function. `body` receives a graph and the argument names, and returns result references."""
        function_def = self.proto.library.function.add(signature={"name": name})
        for index, dtype in enumerate(inputs):
            function_def.signature.input_arg.add(name=f"arg{index}", type=DTYPE_CODES[dtype.name])
        results = body(Graph(function_def.node_def), *(arg.name for arg in function_def.signature.input_arg))
        for index, (dtype, result) in enumerate(zip(outputs, results, strict=True)):
            function_def.signature.output_arg.add(name=f"result{index}", type=DTYPE_CODES[dtype.name])
            function_def.ret[f"result{index}"] = result
        return Function(name)

    def add_loop(self, frame, initial, invariants, condition, body):
        """Adds a TensorFlow 1 loop over (name, dtype) pairs. Callbacks receive the variables, then the invariants."""
        entered = [self.Enter(name, frame_name=frame, is_constant=True) for name in invariants]
        merges = [
            self.Merge(self.Enter(name, frame_name=frame), f"{frame}/next{index}")
            for index, (name, _) in enumerate(initial)
        ]
        loop_condition = self.LoopCond(condition(*merges, *entered))
        switches = [self.Switch(merge, loop_condition) for merge in merges]
        next_values = body(*(self.Identity(f"{switch}:1") for switch in switches), *entered)
        for index, (value, (_, dtype)) in enumerate(zip(next_values, initial, strict=True)):
            self.NextIteration(value, name=f"{frame}/next{index}", T=dtype)
        return [self.Exit(switch) for switch in switches]

    def to_bytes(self):
        return self.proto.SerializeToString()


def _encode_varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encode_varint(number >> 7)


def encode_table(entries):
    """Returns `entries` as a LevelDB table with one data block."""

    def encode_block(pairs):
        records = b"".join(
            b"\0" + _encode_varint(len(key)) + _encode_varint(len(value)) + key + value for key, value in pairs
        )
        content = records + struct.pack("<II", 0, 1) + b"\0"
        return content + struct.pack("<I", checkpoint.compute_checksum(content))

    data = encode_block(sorted(entries.items()))
    index = encode_block([(b"\xff", b"\0" + _encode_varint(len(data) - 5))])
    return (
        data
        + index
        + (b"\0\0" + _encode_varint(len(data)) + _encode_varint(len(index) - 5)).ljust(40, b"\0")
        + checkpoint.TABLE_MAGIC
    )


def write_checkpoint(prefix, tensors, shards=1):
    prefix.parent.mkdir(parents=True, exist_ok=True)
    entries = {b"": schema.get_message_class("BundleHeaderProto")(num_shards=shards).SerializeToString()}
    contents = [b""] * shards
    for index, (name, array) in enumerate(tensors.items()):
        shard, content = index % shards, array.tobytes()
        entry = schema.get_message_class("BundleEntryProto")(
            dtype=DTYPE_CODES[array.dtype.name], shard_id=shard, offset=len(contents[shard]), size=len(content)
        )
        entry.crc32c = checkpoint.compute_checksum(content)
        set_shape(entry.shape, array.shape)
        entries[name.encode()] = entry.SerializeToString()
        contents[shard] += content
    prefix.with_suffix(".index").write_bytes(encode_table(entries))
    for shard, content in enumerate(contents):
        prefix.with_suffix(f".data-{shard:05}-of-{shards:05}").write_bytes(content)


def write_saved_model(directory, graph, signatures, variables, shards=1):
    """`signatures` maps keys to (inputs, outputs). `variables` maps node names to values."""
    keys = [f"layer/{name}" for name in variables]
    names, slice_specs = graph.const([key.encode() for key in keys], STRING), graph.const([b""] * len(keys), STRING)
    restore = graph.RestoreV2(graph.const(b"/not/to/be/opened", STRING), names, slice_specs)
    assigned = [graph.AssignVariableOp(name, f"{restore}:{index}") for index, name in enumerate(variables)]
    root = graph.NoOp(*(f"^{name}" for name in assigned))
    model = schema.get_message_class("SavedModel")()
    model.meta_graphs.add(meta_info_def={"tags": ["train"]})
    meta = model.meta_graphs.add(meta_info_def={"tags": ["serve"]}, graph_def=graph.proto)
    meta.saver_def.restore_op_name = root
    for key, (inputs, outputs) in signatures.items():
        for tensor_infos, tensors in (
            (meta.signature_def[key].inputs, inputs),
            (meta.signature_def[key].outputs, outputs),
        ):
            for name, node in tensors.items():
                tensor_infos[name].name = node
    write_checkpoint(directory / "variables/variables", dict(zip(keys, variables.values(), strict=True)), shards)
    (directory / "saved_model.pb").write_bytes(b"\x08\x01" + model.SerializeToString())


def run_module(module, *arrays, state=None):
    (function,) = func.get_entry_points(module).values()
    lower_module(module, shapes=dict(zip(func.get_input_names(function), map(np.shape, arrays), strict=True)))
    return evaluate.call_function(function, [np.asarray(array) for array in arrays], state)


def run_graph(graph, outputs, *arrays, inputs=None):
    return run_module(read_model(graph.to_bytes(), inputs=inputs, outputs=outputs), *arrays)

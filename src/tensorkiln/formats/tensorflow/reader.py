"""Reads a SavedModel or a GraphDef and selects its inputs and outputs."""

import contextlib
import re
from collections.abc import Mapping, Sequence

from tensorkiln.dialects import func
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.formats.detection import TENSORFLOW_TEXT
from tensorkiln.formats.tensorflow import schema
from tensorkiln.formats.tensorflow.attributes import decode_dynamic_shape, decode_element_type
from tensorkiln.formats.tensorflow.checkpoint import FileReader
from tensorkiln.formats.tensorflow.feed_types import PLACEHOLDERS, infer_feed_element
from tensorkiln.formats.tensorflow.importer import Importer
from tensorkiln.formats.tensorflow.initializers import INIT_SIGNATURE, Initializers
from tensorkiln.formats.tensorflow.nodes import CONTROL_PORT, Nodes, Port
from tensorkiln.formats.tensorflow.schema import Message
from tensorkiln.formats.tensorflow.writes import find_written_variables
from tensorkiln.ir import Operation
from tensorkiln.ir.types import PartialShape, Tensor, Type

DEFAULT_SIGNATURE = "serving_default"
FIRST_VERSION_WITH_SCALAR_PLACEHOLDERS = 22  # in earlier versions, an empty shape means unknown rank
_NEVER_OUTPUTS = ("Const", "NoOp", "Assert", *PLACEHOLDERS)


def read_model(
    content: bytes,
    signature: str | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> Operation:
    """Imports a graph that requires no checkpoint."""
    return read_signature(content, signature, inputs, outputs, None, shares_state=False)[0]


def read_signature(
    content: bytes,
    signature: str | None,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
    read_file: FileReader | None,
    shares_state: bool,
) -> tuple[Operation, list[str]]:
    """Returns a module with one public function (`signature`, or the `inputs`-`outputs` subgraph), and all signatures.

    With `shares_state`, the variables that other signatures write are marked, so that they do not become constants.
    """
    meta_graphs, is_saved_model = _parse_meta_graphs(content)
    module = _import_meta_graph(
        _select_meta_graph(meta_graphs, signature), is_saved_model, signature, inputs, outputs, read_file
    )
    (key,) = func.get_entry_points(module)
    if inputs or outputs:
        return module, [key]
    keys = sorted({key, *(name for graph in meta_graphs for name in graph.signature_def)} - {INIT_SIGNATURE})
    if shares_state and (states := [op for op in module.body if op.name == "tk.state"]):
        written = {name for other in keys if other != key for name in _find_writes(meta_graphs, other)}
        for state in states:
            if state["name"] in written:
                state.attributes["is_written_elsewhere"] = True
    return module, keys


def _find_writes(meta_graphs: Sequence[Message], key: str) -> set[str]:
    meta_graph = _select_meta_graph(meta_graphs, key)
    library = {function.signature.name: function for function in meta_graph.graph_def.library.function}
    try:
        fetches = _get_declared_ports(meta_graph.signature_def[key].outputs).values()
        return find_written_variables(Nodes(meta_graph.graph_def.node), fetches, library)
    except ModelError:  # importing that signature raises the same error, so it never runs
        return set()


def _import_meta_graph(
    meta_graph: Message,
    is_saved_model: bool,
    signature: str | None,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
    read_file: FileReader | None,
) -> Operation:
    graph = meta_graph.graph_def
    if not graph.node:
        raise ModelError("the graph has no nodes")
    nodes = Nodes(graph.node)
    library = {function.signature.name: function for function in graph.library.function}

    key, declared = "main", schema.get_message_class("SignatureDef")()
    if signature is not None or (is_saved_model and not outputs):
        key = _select_signature_key(meta_graph, signature)
        declared = meta_graph.signature_def[key]
    fetches = (
        _resolve_ports(nodes, outputs)
        if outputs
        else _get_declared_ports(declared.outputs) or _resolve_ports(nodes, _find_unused_nodes(nodes))
    )
    if not fetches:
        raise ModelError("the graph has no outputs")
    feeds = _resolve_ports(nodes, inputs or ())
    if not feeds and not outputs:
        feeds = _get_declared_ports(declared.inputs)
    if not feeds:
        feeds = _resolve_ports(
            nodes, [name for name in nodes.find_required(fetches.values(), ()) if nodes[name].op in PLACEHOLDERS]
        )

    types: dict[Port, Type] = {}
    undeclared = schema.get_message_class("TensorInfo")()
    for port in feeds.values():
        if port in types:
            raise ModelError(f"the node {port.node[:200]!r} is among the inputs twice")
        # By tensor name, since a node in `inputs` may be named like an unrelated input of the signature.
        info = next((info for info in declared.inputs.values() if Port.parse(info.name) == port), undeclared)
        has_shape = info.HasField("tensor_shape")
        shape = decode_dynamic_shape(info.tensor_shape) if has_shape else _get_feed_shape(nodes[port.node], port, graph)
        element = decode_element_type(info.dtype) if info.dtype else infer_feed_element(nodes, port, library)
        types[port] = Tensor(shape, element)
    importer = Importer(library, Initializers(meta_graph, nodes, library, read_file).get_initial_values)
    names: dict[str, tuple[object, ...]] = {"tk.inputs": tuple(feeds), "tk.outputs": tuple(fetches)}
    if not (inputs or outputs) and any(info.HasField("tensor_shape") for info in declared.outputs.values()):
        # Informational only: code generation uses the inferred types.
        names["tk.output_types"] = tuple(_get_declared_type(declared.outputs[name]) for name in fetches)
    importer.add_entry_point(key, nodes, types, list(fetches.values()), **names)
    return importer.module


def _parse_meta_graphs(content: bytes) -> tuple[Sequence[Message], bool]:
    """Returns the MetaGraphDefs, and whether `content` is a SavedModel."""
    text = re.match(TENSORFLOW_TEXT, content)
    parse = schema.parse_text if text else schema.parse_binary
    if not (text[1].startswith((b"saved", b"meta")) if text else _is_binary_saved_model(content)):
        meta_graph = schema.get_message_class("MetaGraphDef")()
        meta_graph.graph_def.MergeFrom(parse("GraphDef", content))
        return [meta_graph], False
    if not (meta_graphs := parse("SavedModel", content).meta_graphs):
        raise ModelError("the SavedModel has no graph")
    return meta_graphs, True


def _is_binary_saved_model(content: bytes) -> bool:
    """Field 1 is an optional number in a SavedModel, and a message in a GraphDef. Field 2 is a message in both."""
    if content.startswith(b"\x12"):
        with contextlib.suppress(ModelError):
            return not schema.parse_binary("GraphDef", content).node
    return content.startswith((b"\x08", b"\x12"))


def _select_meta_graph(meta_graphs: Sequence[Message], signature: str | None) -> Message:
    """Prefers a meta graph that has `signature`, then one for serving on a CPU."""

    def get_sort_key(meta_graph: Message) -> tuple[bool, bool, int]:
        tags = meta_graph.meta_info_def.tags
        return signature is not None and signature not in meta_graph.signature_def, "serve" not in tags, len(tags)

    return min(meta_graphs, key=get_sort_key)


def _select_signature_key(meta_graph: Message, requested_key: str | None) -> str:
    keys = sorted(set(meta_graph.signature_def) - {INIT_SIGNATURE})
    key = requested_key if requested_key is not None else keys[0] if len(keys) == 1 else DEFAULT_SIGNATURE
    if key not in keys:
        hint = f"choose among {', '.join(keys)[:500]}" if keys else "name its nodes with --inputs and --outputs"
        raise InputError(f"the model has no signature {key!r}; {hint}")
    return str(key)


def _get_declared_ports(tensors: Mapping[str, Message]) -> dict[str, Port]:
    """Returns the ports in natural sort order (output_2 before output_10), since the file's map is unordered."""
    names = sorted(tensors, key=lambda name: (re.sub(r"\d+", lambda match: match[0].zfill(20), name), name))
    if composite := [name for name in names if not tensors[name].name]:
        raise UnsupportedError(f"{composite[0][:200]!r} is a sparse or composite tensor, which is not supported")
    return {name: Port.parse(tensors[name].name) for name in names}


def _get_declared_type(info: Message) -> Tensor:
    return Tensor(decode_dynamic_shape(info.tensor_shape), decode_element_type(info.dtype))


def _resolve_ports(nodes: Nodes, names: Sequence[str]) -> dict[str, Port]:
    ports = {name: Port.parse(name) for name in names}
    for name, port in ports.items():
        if port.node not in nodes.by_name or port.position == CONTROL_PORT:
            raise InputError(f"the graph has no node {name[:200]!r}")
    return ports


def _find_unused_nodes(nodes: Nodes) -> list[str]:
    used = {Port.parse(text).node for node in nodes.by_name.values() for text in node.input}
    return [name for name, node in nodes.by_name.items() if name not in used and node.op not in _NEVER_OUTPUTS]


def _get_feed_shape(node: Message, port: Port, graph: Message) -> PartialShape | None:
    if node.op in (*PLACEHOLDERS, "PlaceholderWithDefault") and "shape" in node.attr:
        shape = decode_dynamic_shape(node.attr["shape"].shape)
        is_legacy = node.op == "Placeholder" and graph.versions.producer < FIRST_VERSION_WITH_SCALAR_PLACEHOLDERS
        return None if shape == () and is_legacy else shape
    recorded = node.attr["_output_shapes"].list.shape
    return decode_dynamic_shape(recorded[port.position]) if port.position < len(recorded) else None

"""Infers the element type of a feed: a placeholder, or any node result used as a subgraph input."""

from collections.abc import Mapping

from tensorkiln.dialects import tf
from tensorkiln.formats.tensorflow.attributes import decode_attributes, decode_element_type
from tensorkiln.formats.tensorflow.importer import get_declared_element, infer_node_results
from tensorkiln.formats.tensorflow.nodes import CONTROL_PORT, Nodes, Port
from tensorkiln.formats.tensorflow.schema import Message
from tensorkiln.ir import OPS, Trait
from tensorkiln.ir.types import BOOL, F32, I32, Opaque, Type

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_DATA_ATTRIBUTES = ("SrcT", "Tparams", "T")
# Maps an operand name in the op table to the attributes that specify its type, where these are not _DATA_ATTRIBUTES.
_OPERAND_ATTRIBUTES = {
    "indices": ("Tindices", "TI", "Tidx"),
    "segment_ids": ("Tsegmentids", "Tindices"),
    "minval": ("Tout", "dtype"),
    "orig_input": ("TInput", "T"),
    **dict.fromkeys(("resource", "handle", "predictions", "indices*"), ()),
}
_BOOLEAN_OPS = ("LogicalAnd", "LogicalOr", "LogicalNot", "All", "Any", "LoopCond", "Assert", "Select", "SelectV2")
_FIXED_RESULTS = {("DecodeWav", 0): F32, ("DecodeWav", 1): I32}  # of unsupported ops that have no type attribute


def infer_feed_element(nodes: Nodes, port: Port, library: Mapping[str, Message]) -> Type:
    """Returns the producer's result type. For an unknown op, falls back to the consumers, then to conventions."""
    visited: set[Port] = set()
    while port not in visited and port.node in nodes.by_name:
        visited.add(port)
        node = nodes[port.node]
        if node.op in PLACEHOLDERS and "dtype" in node.attr:
            return decode_element_type(node.attr["dtype"].type)
        inputs = _get_data_inputs(node)
        # The markers show which operand's type a result has, so that only that operand is traced to its producer.
        markers: list[Type] = [Opaque(f"!operand.{index}") for index in range(len(inputs))]
        results = infer_node_results(node, decode_attributes(node), markers, library)
        if results is None or port.position >= len(results):
            break
        if (element := results[port.position][1]) not in markers:
            return element
        if declared_element := find_operand_element(node, index := markers.index(element)):
            return declared_element
        port = inputs[index]
    return _infer_from_consumers(nodes, port) or _guess_element(nodes, port)


def find_operand_element(node: Message, index: int) -> Type | None:
    """Returns the element type that `node` requires of operand `index`, or None if the op table omits it."""
    name = f"tf.{node.op}"
    if node.op in _BOOLEAN_OPS and (index == 0 or node.op.startswith("Logical")):
        return BOOL
    if name not in tf.RESULTS:
        return None
    operands = OPS[name].operands
    sources = [column.partition(":")[2] for column in tf.RESULTS[name]]
    data_index = int(sources[0]) if sources and sources[0].isdigit() else 0
    is_data = index == data_index or Trait.ELEMENTWISE in OPS[name].traits
    keys = _OPERAND_ATTRIBUTES.get(operands[index] if index < len(operands) else "", _DATA_ATTRIBUTES * is_data)
    return next(
        (decode_element_type(node.attr[key].type) for key in keys if key in node.attr and node.attr[key].type), None
    )


def _get_data_inputs(node: Message) -> list[Port]:
    return [port for port in map(Port.parse, node.input) if port.position != CONTROL_PORT]


def _infer_from_consumers(nodes: Nodes, port: Port) -> Type | None:
    for consumer in nodes.by_name.values():
        for index, operand in enumerate(_get_data_inputs(consumer)):
            if operand == port and (element := find_operand_element(consumer, index)):
                return element
    return None


def _guess_element(nodes: Nodes, port: Port) -> Type:
    if (node := nodes.by_name.get(port.node)) is None:
        return F32
    return _FIXED_RESULTS.get((node.op, port.position)) or get_declared_element(node, decode_attributes(node)) or F32

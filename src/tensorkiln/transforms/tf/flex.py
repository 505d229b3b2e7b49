"""Flex ops: TensorFlow's ops inside a .tflite file, each with its NodeDef in its options."""

import struct

from flatbuffers import flexbuffers

from tensorkiln.formats.tensorflow import schema
from tensorkiln.formats.tensorflow.attributes import decode_attributes
from tensorkiln.formats.tensorflow.importer import check_node
from tensorkiln.ir import Operation
from tensorkiln.ir.types import Tensor
from tensorkiln.transforms.tf.functional import TFL_NAMES

PREFIX = "Flex"


def _parse_node_def(op: Operation) -> schema.Message:
    try:
        content = flexbuffers.GetRoot(op["custom_option"]).AsVector[1].AsStringBytes
    except ValueError, TypeError, LookupError, struct.error:
        raise op.make_error("its custom options do not contain a NodeDef") from None
    return schema.parse_binary("NodeDef", bytes(content))


def lift_flex_ops(module: Operation) -> None:
    """Converts Flex ops and control flow (which may carry tensor lists) to `tf`. Drops shapes, which may be stale."""
    tf_names = {tfl: tf for tf, tfl in TFL_NAMES.items()}
    for op in module.walk():
        if op.name == "tfl.custom" and op["custom_code"].startswith(PREFIX):
            op.name, op.attributes = (
                "tf." + op["custom_code"].removeprefix(PREFIX),
                decode_attributes(_parse_node_def(op)),
            )
            check_node(op, len(op.operands))
        elif op.name in tf_names:
            op.name = tf_names[op.name]
        if op.operands:
            arguments = [argument for region in op.regions for argument in region.block.arguments]
            for value in (*op.results, *arguments):
                value.type = Tensor(None, value.element)

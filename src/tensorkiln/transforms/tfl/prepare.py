"""The pass that rewrites `tf` ops for LiteRT before legalization."""

from pathlib import Path

import numpy as np

from tensorkiln.ir import Operation, Value
from tensorkiln.lowering.tf_to_tfl.inference import build_typed_op
from tensorkiln.rewrite import RuleSet
from tensorkiln.transforms.tfl.conditions import get_constant_ints


def is_unit_stride_valid_convolution(op: Operation) -> bool:
    strides_and_dilations = {*op["strides"], *(op["dilations"] or ())}
    return bool(op["padding"] == "VALID" and op["data_format"] in ("NHWC", None) and strides_and_dilations == {1})


def build_dilated_convolution(
    op: Operation, x: Value, filter: Value, block: Value, paddings: Value, crops: Value
) -> Value | None:
    """Builds `op` as a dilated convolution, padded by `paddings - crops`."""
    rates = get_constant_ints(block)
    if rates is None or len(rates) != 2 or paddings.constant is None or crops.constant is None:
        return None
    edges = (paddings.constant - crops.constant).astype(np.int32)
    if edges.min() < 0:
        return None
    padded = build_typed_op("tf.Pad", x, build_typed_op("tf.Const", value=np.pad(edges, ((1, 1), (0, 0)))))
    return build_typed_op(op.name, padded, filter, **{**op.attributes, "dilations": (1, *rates, 1)})


_HELPERS = {
    helper.__name__: helper
    for helper in (build_dilated_convolution, get_constant_ints, is_unit_stride_valid_convolution)
}
RULES = RuleSet().load(Path(__file__).with_suffix(".rules"), _HELPERS)


def prepare_module(module: Operation) -> None:
    RULES.apply(module)

"""Signal processing ops that stock LiteRT provides as custom ops."""

import functools
import math

import numpy as np

from tensorkiln.dialects import tf  # noqa: F401 (declares the ops that are built)
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import OPS, Operation, Value, build_value
from tensorkiln.ir.types import F32, Tensor
from tensorkiln.ir.verify import get_checked_operands
from tensorkiln.lowering.tfl_to_stablehlo.common import CUSTOM, parse_custom_options
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()
MAX_BITS_PER_PRODUCT = 6


@RULES.on(CUSTOM + "AudioSpectrogram", CUSTOM + "Mfcc")
def _lower_audio_op(op: Operation) -> Value:
    """These are TensorFlow's ops, with their attributes as options. LiteRT reads each as an integer."""
    name, options = "tf." + op["custom_code"], parse_custom_options(op)
    attributes = {key: int(options.get(key, 0)) for key in OPS[name].attributes}
    return build_value(name, *op.operands, type=Tensor(None, F32), **attributes)


@RULES.on(CUSTOM + "aeq.hadamard_rotation")
def _lower_hadamard_rotation(op: Operation) -> Value:
    """Multiplies blocks of the last axis by a Hadamard matrix, factored into a Kronecker product of small ones."""
    (x,), size = get_checked_operands(op, "x[...,_]"), int(parse_custom_options(op).get("hadamard_size", 0))
    require(
        size.bit_count() == 1 and size > 0 and x.shape[-1] % size == 0,
        f"hadamard_size {size} must be a power of two that divides the last axis of {x.shape}",
    )
    require(x.element is F32, f"expected f32, not {x.element}")
    blocks, bits = x, size.bit_length() - 1
    for processed_bits in range(0, bits, MAX_BITS_PER_PRODUCT):
        matrix = functools.reduce(
            np.kron, [np.array([[1, 1], [1, -1]])] * min(bits - processed_bits, MAX_BITS_PER_PRODUCT)
        )
        blocks = hlo.reshape(blocks, (x.size // size, len(matrix), size // len(matrix)))
        blocks = hlo.dot(blocks, hlo.constant(matrix / math.sqrt(len(matrix)), F32), ([1], [0]))  # moves the axis last
    return hlo.reshape(blocks, x.shape)

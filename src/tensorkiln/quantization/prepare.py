"""The pass that prepares a float module for quantization."""

from pathlib import Path

from tensorkiln.dialects.tfl import constant
from tensorkiln.ir import Operation, Value, build_value
from tensorkiln.ir.types import F32, I8, Tensor, make_quantized_type
from tensorkiln.rewrite import RuleSet
from tensorkiln.transforms.tfl import constants
from tensorkiln.transforms.tfl.conditions import compute_quantization_grid, is_invertible
from tensorkiln.transforms.tfl.movement import build_shape


def lower_fake_quant(op: Operation, x: Value) -> Value | None:
    if (grid := compute_quantization_grid(op)) is None:
        return None
    type = Tensor(
        x.partial_shape, make_quantized_type(I8, F32.dtype.type(grid.step), 127 - round(grid.high / grid.step))
    )
    return build_value("tfl.dequantize", build_value("tfl.quantize", x, type=type, qtype=type), type=x.type)


_HELPERS = {
    "F32": F32,
    **{helper.__name__: helper for helper in (constant, is_invertible, build_shape, lower_fake_quant)},
}
RULES = RuleSet(constants.DEQUANTIZATION_RULES, constants.RULES).load(Path(__file__).with_suffix(".rules"), _HELPERS)


def prepare_module(module: Operation) -> None:
    RULES.apply(module)

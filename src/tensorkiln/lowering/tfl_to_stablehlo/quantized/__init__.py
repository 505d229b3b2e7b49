"""Arithmetic on quantized values, equal bit for bit to LiteRT's reference kernels (docs/integer-arithmetic.md)."""

from tensorkiln.lowering.tfl_to_stablehlo.quantized import (
    activations,
    binary,
    contractions,
    conversions,
    hybrid,
    reductions,
    resize,
    softmax,
)
from tensorkiln.rewrite import RuleSet

_FAMILIES = (activations, binary, contractions, conversions, hybrid, reductions, resize, softmax)
RULES = RuleSet(*(family.RULES for family in _FAMILIES))

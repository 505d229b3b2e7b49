"""The rules from `tf` to `tfl` that lose neither accuracy nor speed, by family of ops."""

from pathlib import Path

from tensorkiln.dialects.tfl import lite
from tensorkiln.lowering.tf_to_tfl.exact import (  # fmt: skip
    basics,
    colors,
    detection,
    diagonals,
    einsum,
    indexing,
    linear_systems,
    matrices,
    normalization,
    quantization,
    recurrent,
    reductions,
    resampling,
    signals,
    slicing,
    windows,
)
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer

FAMILIES = (
    basics, slicing, indexing, diagonals, reductions, matrices, linear_systems, einsum, windows, normalization,
    resampling, colors, detection, signals, recurrent, quantization,
)  # fmt: skip

RULES = Legalizer(*(family.RULES for family in FAMILIES))
RULES.load_typed(Path(__file__).with_name("structure.rules"), narrow_indices=lite.narrow_indices)
RULES.load_typed(
    Path(__file__).with_name("elementwise.rules"), SELU_ALPHA=1.6732632423543772, SELU_SCALE=1.0507009873554805
)

"""The rules for a `.tflite` file: `exact`, and decompositions of the ops that otherwise lower directly to StableHLO."""

from tensorkiln.lowering.tf_to_tfl import exact
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer
from tensorkiln.lowering.tf_to_tfl.portable import complex_numbers, functions, structure

RULES = Legalizer(complex_numbers.RULES, structure.RULES, exact.RULES, functions.RULES)

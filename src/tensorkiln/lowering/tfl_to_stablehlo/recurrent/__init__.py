"""Recurrent layers, lowered to loops over time with the input projections hoisted out."""

from tensorkiln.lowering.tfl_to_stablehlo.recurrent import basic_lstm, layers, svdf
from tensorkiln.rewrite import RuleSet

RULES = RuleSet(layers.RULES, basic_lstm.RULES, svdf.RULES)

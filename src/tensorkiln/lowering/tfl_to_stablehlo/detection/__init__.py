"""Object detection ops: non-maximum suppression and SSD postprocessing."""

from tensorkiln.lowering.tfl_to_stablehlo.detection import postprocess, suppression
from tensorkiln.rewrite import RuleSet

RULES = RuleSet(suppression.RULES, postprocess.RULES)

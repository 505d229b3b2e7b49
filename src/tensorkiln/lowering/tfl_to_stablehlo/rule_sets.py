"""The rule sets of this package, in the order in which they are tried."""

from collections.abc import Collection, Iterator

from tensorkiln.lowering.tfl_to_stablehlo.common import CUSTOM
from tensorkiln.rewrite import RuleSet

RECURRENT = ("lstm", "rnn", "svdf")
AUDIO = ("AudioSpectrogram", "Mfcc")


def iterate_rule_sets(op_names: Collection[str] | None) -> Iterator[RuleSet]:
    """A set for uncommon ops is imported only if `op_names` needs it, or is None."""

    from tensorkiln.lowering.tfl_to_stablehlo import (
        contractions,
        elementwise,
        indexing,
        movement,
        pooling,
        reductions,
        slicing,
        storage,
        variables,
    )
    from tensorkiln.lowering.tfl_to_stablehlo.bounded import counted, ops, values

    def has_op(*patterns: str) -> bool:
        """A pattern with a dot is a prefix of an op's name, and any other a substring."""
        return op_names is None or any(
            name.startswith(pattern) if "." in pattern else pattern in name for pattern in patterns for name in op_names
        )

    yield values.RULES
    if has_op("tfl.bounded"):
        from tensorkiln.lowering.tfl_to_stablehlo.bounded import inputs

        yield inputs.RULES
    yield from (counted.RULES, ops.RULES)
    if has_op(*RECURRENT):
        from tensorkiln.lowering.tfl_to_stablehlo import recurrent

        yield recurrent.RULES
    if has_op("non_max_suppression", CUSTOM):
        from tensorkiln.lowering.tfl_to_stablehlo import detection

        yield detection.RULES
    if has_op("quant.scast"):
        from tensorkiln.lowering.tfl_to_stablehlo import quantized

        yield quantized.RULES
    for module in (storage, contractions, pooling, elementwise, slicing, movement, indexing, reductions):
        yield module.RULES
    if has_op("tfl.resize", "tf."):
        from tensorkiln.lowering.tfl_to_stablehlo import resizing

        yield resizing.RULES
    yield variables.RULES
    if has_op(CUSTOM):
        from tensorkiln.lowering.tfl_to_stablehlo import mediapipe

        yield mediapipe.RULES
    if has_op(*AUDIO, "hadamard_rotation"):
        from tensorkiln.lowering.tfl_to_stablehlo import signals

        yield signals.RULES
    if has_op("tfl.random", "tfl.multinomial"):
        from tensorkiln.lowering.tf_to_stablehlo import random

        yield random.RULES
    if has_op("tf.", *AUDIO):
        from tensorkiln.lowering import tf_to_stablehlo

        yield tf_to_stablehlo.RULES

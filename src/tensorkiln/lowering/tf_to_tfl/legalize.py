"""The passes that legalize `tf` ops to `tfl`."""

import math
from collections import Counter
from pathlib import Path

from tensorkiln.dialects import func
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import F32
from tensorkiln.lowering.tf_to_tfl import exact
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer


def _is_near(value: Value, number: float) -> bool:
    """Whether `value` is a constant f32 scalar equal to `number` up to rounding."""
    source = cast.operands[0] if (cast := value.get_defining_op("tf.Cast")) else value
    array = source.constant
    return (
        value.element is F32
        and array is not None
        and not array.ndim
        and math.isclose(array.item(), number, rel_tol=2e-7)
    )


IDIOMS = Legalizer()
IDIOMS.op("DynamicStitch ParallelDynamicStitch")(exact.indexing.lower_partition_stitch)
IDIOMS.load_typed(
    Path(__file__).with_name("idioms.rules"), is_near=_is_near, is_argument=lambda value: value.op is None
)


def _legalize_module(module: Operation, rules: Legalizer) -> None:
    IDIOMS.apply(module)
    rules.apply(module)
    for function in func.get_functions(module).values():
        if len(function.regions[0].blocks) == 1:
            func.update_type(function)


def _number_seeded_copies(module: Operation) -> None:
    """TensorFlow inlines calls too, and each copy of a seeded random op then has its own counter."""
    for function in func.get_functions(module).values():
        copy_counts: Counter[str] = Counter()
        for op in function.walk():
            if op.dialect == "tf" and (op.attributes.get("seed") or op.attributes.get("seed2")):
                if copy_index := copy_counts[str(op.location)]:
                    op.attributes["tk.copy_index"] = copy_index
                copy_counts[str(op.location)] += 1


def lower_to_tfl(module: Operation) -> None:
    _number_seeded_copies(module)
    _legalize_module(module, exact.RULES)


def legalize_to_tfl(module: Operation) -> None:
    """Ops that LiteRT cannot express are left unchanged."""
    from tensorkiln.lowering.tf_to_tfl import portable

    _legalize_module(module, portable.RULES)

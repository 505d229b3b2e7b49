"""What only a model with bounded inputs needs, since there nearly every shape holds a run-time number."""

import functools
import operator

from tensorkiln.analysis.stablehlo import analyze_elements, analyze_scalar, is_index_tensor
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Operation, Value, get_splat_value
from tensorkiln.ir.types import I32
from tensorkiln.lowering.tfl_to_stablehlo.bounded.values import bound_of, bounded
from tensorkiln.lowering.tfl_to_stablehlo.common import materialize_integer, require_constant_ints
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()
LONGEST_SHAPE = 64


@RULES.on("tfl.bounded")
def _mark_prefix(op: Operation) -> Value | None:
    """Tells the optimizer which rows it need not compute."""
    (padded_value, used), axis = op.operands, op["axis"]
    if padded_value.get_defining_op("tk.prefix") or padded_value.scalar.kind == "c":
        return None
    return bounded(hlo.prefix(padded_value, axis, used), axis, used)


@RULES.on(*(f"stablehlo.{name}" for name in ("slice", "gather", "reshape", "convert", "add", "subtract")))
def _pick_extents(op: Operation) -> Value | None:
    """The fixed extents of a shape stay constants, and the length stays the very value that it was."""
    if (
        not is_index_tensor(op.result)
        or op.operands[0].size > LONGEST_SHAPE
        or all(x.constant is not None for x in op.operands)
    ):
        return None
    picked = analyze_elements(op.result)
    if not any(entry.source for entry in picked):
        return hlo.reshape(hlo.constant([entry.offset for entry in picked], op.result.scalar), op.result.shape)
    offset, source = picked[0].offset, picked[0].source
    is_same = source and source is not op.result and source.type == op.result.type and source.scalar is I32
    return source if is_same and not offset and not op.result.rank else None


@RULES.on("stablehlo.maximum", "stablehlo.minimum")
def _drop_clamp(op: Operation) -> Value | None:
    if op.result.rank or not is_index_tensor(op.result):
        return None
    for low, high in (op.operands, op.operands[::-1]):
        if analyze_scalar(low).is_at_most(analyze_scalar(high)):
            return high if op.name == "stablehlo.maximum" else low
    return None


@RULES.on("stablehlo.multiply", "stablehlo.divide")
def _drop_unit(op: Operation) -> Value | None:
    return op.operands[0] if is_index_tensor(op.result) and get_splat_value(op.operands[1].constant) == 1 else None


@RULES.on("tfl.reduce_prod")
def _count_elements(op: Operation) -> Value | None:
    """As products of numbers, whose limits are known."""
    x = op.operands[0]
    if bound_of(x) or x.element is not I32 or x.rank != 1 or not 0 < x.size <= LONGEST_SHAPE or op["keep_dims"]:
        return None
    factors = [hlo.convert(materialize_integer(entry), I32) for entry in analyze_elements(x)]
    return (
        functools.reduce(operator.mul, factors) if require_constant_ints(op, op.operands[1]) in ((0,), (-1,)) else None
    )

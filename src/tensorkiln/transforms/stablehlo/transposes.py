"""Sinks transposes until they cancel, so that a channels-first model runs channels-last throughout."""

from collections.abc import Sequence

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import get_extents, get_other_axes
from tensorkiln.ir import Operation, Trait, Value, insert_op
from tensorkiln.ir.types import Shape, Tensor
from tensorkiln.rewrite import RuleSet
from tensorkiln.rewrite.cse import eliminate_common_subexpressions
from tensorkiln.transforms.stablehlo import simplify

RULES = RuleSet(simplify.RULES, is_input_verified=True)

# The non-elementwise ops that a transpose can sink through, with their per-axis attributes.
PER_AXIS_ATTRIBUTES = {
    "stablehlo.concatenate": (),
    "stablehlo.pad": ("edge_padding_low", "edge_padding_high", "interior_padding"),
    "stablehlo.reduce": (),
    "stablehlo.reduce_window": ("window_dimensions", "window_strides", "base_dilations", "window_dilations", "padding"),
    "stablehlo.slice": ("start_indices", "limit_indices", "strides"),
}


def sink_transposes(module: Operation) -> None:
    RULES.apply(module)
    eliminate_common_subexpressions(module)


@RULES.on("*")
def _sink_transpose(op: Operation) -> Value | None:
    if len(op.results) != 1 or not (op.name in PER_AXIS_ATTRIBUTES or Trait.ELEMENTWISE in op.definition.traits):
        return None
    tensors = [
        x for x in op.operands if x.rank and x.constant is None and not x.get_defining_op("stablehlo.broadcast_in_dim")
    ]
    orders = {
        transpose["permutation"] if (transpose := x.get_defining_op("stablehlo.transpose")) else () for x in tensors
    }
    if len(orders) != 1 or not (order := hlo.to_ints(*orders)):
        return None
    if op.name == "stablehlo.reduce" and simplify.get_combiner_name(op) is None:
        return None
    inverse = hlo.to_ints(np.argsort(order))
    cloned_op = insert_op(op.clone({x: _transpose_operand(x, inverse) for x in op.operands if x.rank}))
    cloned_op.attributes |= {
        name: get_extents(op[name], inverse) for name in PER_AXIS_ATTRIBUTES.get(op.name, ()) if op[name]
    }
    if op.name == "stablehlo.concatenate":
        cloned_op.attributes["dimension"] = order[op["dimension"]]
    elif op.name == "stablehlo.reduce":
        cloned_op.attributes["dimensions"] = tuple(sorted(get_extents(order, op["dimensions"])))
        order = _compute_ranks(get_extents(order, get_other_axes(len(order), op["dimensions"])))
    cloned_op.result.type = Tensor(get_extents(op.result.shape, hlo.to_ints(np.argsort(order))), op.result.element)
    return hlo.transpose(cloned_op.result, order)


def _compute_ranks(numbers: Sequence[int]) -> Shape:
    return tuple(map(sorted(numbers).index, numbers))


def _transpose_operand(x: Value, order: Shape) -> Value:
    if broadcast := x.get_defining_op("stablehlo.broadcast_in_dim"):
        axes = [order.index(axis) for axis in broadcast["broadcast_dimensions"]]
        return hlo.broadcast_to(broadcast.operands[0], get_extents(x.shape, order), axes)
    return hlo.transpose(x, order)

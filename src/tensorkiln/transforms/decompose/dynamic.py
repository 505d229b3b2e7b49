"""Refines a dynamically shaped program to static shapes, once its argument shapes are static."""

from typing import Any

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.evaluate import folding_rules
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.builder import infer_types
from tensorkiln.ir.types import I32
from tensorkiln.rewrite import RuleSet
from tensorkiln.transforms.decompose.predicates import has_dynamic_shape

RULES = RuleSet(folding_rules.RULES)


def refine_result_types(rules: RuleSet, op: Operation) -> Value | None:
    """Infers the result types of `op` from its static operand types, after applying `rules` to its regions."""
    if not op.definition.infer or not any(map(has_dynamic_shape, op.results)):
        return None
    if op.name == "stablehlo.bitcast_convert":
        return hlo.bitcast(op.operands[0], op.result.scalar)
    for region in op.regions:
        if op.name == "stablehlo.while":
            for argument, operand in zip(region.block.arguments, op.operands, strict=True):
                argument.type = operand.type
        rules.apply(region.block)
    for result, type in zip(op.results, infer_types(op), strict=True):
        result.type = type
    return None


def require_constant_operand(op: Operation, position: int) -> Any:
    if (array := op.operands[position].constant) is None:
        raise op.make_unsupported_error("a shape that depends on data")
    return tuple(map(tuple, array.tolist())) if array.ndim > 1 else tuple(array.ravel().tolist())


@RULES.on("stablehlo.get_dimension_size")
def _fold_dimension_size(op: Operation) -> Value:
    return hlo.constant(op.operands[0].shape[op["dimension"]], I32)


@RULES.on("stablehlo.dynamic_reshape")
def _refine_reshape(op: Operation) -> Value:
    return hlo.reshape(op.operands[0], require_constant_operand(op, 1))


@RULES.on("stablehlo.dynamic_iota")
def _refine_iota(op: Operation) -> Value:
    return hlo.iota(require_constant_operand(op, 0), op["iota_dimension"], op.result.scalar)


@RULES.on("stablehlo.dynamic_broadcast_in_dim")
def _refine_broadcast(op: Operation) -> Value:
    return hlo.broadcast_to(op.operands[0], require_constant_operand(op, 1), op["broadcast_dimensions"])


@RULES.on("stablehlo.dynamic_pad")
def _refine_pad(op: Operation) -> Value:
    return hlo.pad(
        op.operands[0],
        zip(require_constant_operand(op, 2), require_constant_operand(op, 3), strict=True),
        op.operands[1],
        require_constant_operand(op, 4),
    )


@RULES.on("stablehlo.real_dynamic_slice")
def _refine_slice(op: Operation) -> Value:
    """Data-dependent `starts` are supported if `limits` is `starts` plus a constant."""
    x, starts, limits, _ = op.operands
    add = limits.get_defining_op("stablehlo.add")
    if starts.constant is None and add and add.operands[0] is starts:
        start_indices = [hlo.reshape(hlo.slice(starts, [axis], [axis + 1]), ()) for axis in range(x.rank)]
        sizes = require_constant_operand(add, 1)
        return hlo.slice(
            hlo.dynamic_slice(x, start_indices, sizes), (0,) * x.rank, sizes, require_constant_operand(op, 3)
        )
    return hlo.slice(
        x, require_constant_operand(op, 1), require_constant_operand(op, 2), require_constant_operand(op, 3)
    )


@RULES.on("stablehlo.dynamic_gather", "stablehlo.dynamic_conv")
def _move_operand_to_attribute(op: Operation) -> Value:
    name, attribute = ("gather", "slice_sizes") if op.name == "stablehlo.dynamic_gather" else ("convolution", "padding")
    return hlo.build_checked(
        name, op.operands[:2], op.result.type, **op.attributes | {attribute: require_constant_operand(op, 2)}
    )

"""Decomposes batch norms, deprecated ops and uncommon convolution attributes."""

import numpy as np

from tensorkiln.dialects import func
from tensorkiln.dialects.func.inlining import drop_unused_functions
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import get_other_axes, require
from tensorkiln.ir import Operation, Trait, Value, build_value, insert_op
from tensorkiln.ir.types import U32, Tensor
from tensorkiln.rewrite import RuleSet
from tensorkiln.transforms.decompose import chlo, custom_calls, dynamic, linear_algebra, random, sharding

_REFINING = RuleSet()
_REFINING.add_rule("*", lambda op: dynamic.refine_result_types(RULES, op))
RULES: RuleSet = RuleSet(
    _REFINING, dynamic.RULES, chlo.BROADCASTS, custom_calls.RULES, linear_algebra.RULES, random.RULES, sharding.RULES
)


def decompose_uncommon_ops(module: Operation) -> None:
    RULES.apply(module)
    drop_unused_functions(module)
    for function in func.get_functions(module).values():
        func.update_type(function)


RULES.add_rule("stablehlo.optimization_barrier", lambda op: op.operands)
RULES.on("stablehlo.replica_id", "stablehlo.partition_id")(lambda op: hlo.constant(0, U32))


@RULES.on("stablehlo.map")
def _decompose_map(op: Operation) -> Value:
    shape, mapping = op.operands[0].shape, dict(zip(op.body.arguments, op.operands, strict=True))

    def broadcast_scalar(scalar: Value) -> Value:
        return mapping.get(scalar) or hlo.broadcast_to(scalar, shape)

    for inner in list(op.body)[:-1]:
        if not inner.operands and not inner.regions:
            mapping[inner.result] = hlo.broadcast_to(insert_op(inner.clone({})).result, shape)
        elif Trait.ELEMENTWISE in inner.definition.traits:
            type = Tensor(shape, inner.result.element)
            mapping[inner.result] = build_value(
                inner.name, *map(broadcast_scalar, inner.operands), type=type, **inner.attributes
            )
        else:
            raise op.make_unsupported_error(f"{inner.name} in its region")
    return broadcast_scalar(op.body.terminator.operands[0])


RULES.add_rule(
    "stablehlo.broadcast", lambda op: hlo.broadcast_to(op.operands[0], (*op["broadcast_sizes"], *op.operands[0].shape))
)
RULES.add_rule(
    "stablehlo.dot", lambda op: hlo.dot(op.operands[0], op.operands[1], ([-1], [0]), result_element=op.result.scalar)
)
RULES.add_rule(
    "stablehlo.torch_index_select", lambda op: hlo.take(op.operands[0], op.operands[1], op["dim"], op["batch_dims"])
)


@RULES.on("stablehlo.convolution", "tk.quantized_convolution")
def _decompose_convolution(op: Operation) -> Value | None:
    """Rewrites `window_reversal` as a reversed kernel, and batch groups as feature groups."""
    (x, kernel), groups = op.operands, op["batch_group_count"]
    reversed_axes = [op["kernel_layout"][2 + axis] for axis in np.flatnonzero(op["window_reversal"] or ())]
    if groups == 1 and not reversed_axes:
        return None
    batch_axis, feature_axis, *_ = op["input_layout"]
    size = x.shape[batch_axis] // groups
    x = hlo.concatenate([hlo.slice_axis(x, batch_axis, i * size, (i + 1) * size) for i in range(groups)], feature_axis)
    overrides = {
        "window_reversal": None,
        "batch_group_count": 1,
        "feature_group_count": op["feature_group_count"] * groups,
    }
    return hlo.build_checked(
        op.name, [x, hlo.reverse(kernel, reversed_axes)], op.result.type, **op.attributes | overrides
    )


class _Features:
    """Broadcasts and reductions between a batch norm's operand and its per-feature vectors."""

    def __init__(self, op: Operation) -> None:
        self.shape, self.axis, self.epsilon = op.operands[0].shape, op["feature_index"], op["epsilon"]
        require(0 <= self.axis < len(self.shape), f"feature_index {self.axis} is out of range for shape {self.shape}")
        self.count = op.operands[0].size // max(1, self.shape[self.axis])

    def broadcast_vector(self, vector: Value) -> Value:
        return hlo.broadcast_to(vector, self.shape, [self.axis])

    def sum_per_feature(self, x: Value) -> Value:
        return hlo.reduce(x, get_other_axes(x.rank, [self.axis]))

    def divide_by_deviation(self, vector: Value, variance: Value) -> Value:
        return vector / hlo.apply_op("sqrt", variance + self.epsilon)

    def normalize_input(self, x: Value, scale: Value, offset: Value, mean: Value, variance: Value) -> Value:
        return (x - self.broadcast_vector(mean)) * self.broadcast_vector(
            self.divide_by_deviation(scale, variance)
        ) + self.broadcast_vector(offset)


RULES.add_rule("stablehlo.batch_norm_inference", lambda op: _Features(op).normalize_input(*op.operands))


@RULES.on("stablehlo.batch_norm_training")
def _decompose_batch_norm_training(op: Operation) -> list[Value]:
    (x, scale, offset), features = op.operands, _Features(op)
    mean = features.sum_per_feature(x) / features.count
    centred = x - features.broadcast_vector(mean)
    variance = features.sum_per_feature(centred * centred) / features.count
    return [features.normalize_input(x, scale, offset, mean, variance), mean, variance]


@RULES.on("stablehlo.batch_norm_grad")
def _decompose_batch_norm_grad(op: Operation) -> list[Value]:
    (x, scale, mean, variance, gradient), features = op.operands, _Features(op)
    centred = x - features.broadcast_vector(mean)
    offset_gradient, moment = features.sum_per_feature(gradient), features.sum_per_feature(gradient * centred)
    correction = features.broadcast_vector(offset_gradient) + centred * features.broadcast_vector(
        moment / (variance + features.epsilon)
    )
    x_gradient = features.broadcast_vector(features.divide_by_deviation(scale, variance)) * (
        gradient - correction / features.count
    )
    return [x_gradient, features.divide_by_deviation(moment, variance), offset_gradient]

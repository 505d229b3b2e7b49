"""SVDF: feature filters, then time filters over their recent outputs, with `rank` filter pairs per unit."""

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I32
from tensorkiln.lowering.tfl_to_stablehlo.common import (
    apply_activation,
    cast_from_storage,
    get_optional_operand,
    get_storage,
    is_quantized,
    update_state,
)
from tensorkiln.lowering.tfl_to_stablehlo.contractions import add_bias
from tensorkiln.lowering.tfl_to_stablehlo.quantized.fixed import quantize_multiplier, rescale
from tensorkiln.lowering.tfl_to_stablehlo.quantized.values import get_quantized_type, get_scale, narrow_to_storage
from tensorkiln.lowering.tfl_to_stablehlo.recurrent.cell import create_linear_map, get_float_weights
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()


@RULES.on("tfl.svdf")
def _lower_svdf(op: Operation) -> Value:
    x, feature_weights, time_weights, bias, state = op.operands
    require(
        x.rank == time_weights.rank == 2 and op["rank"] > 0,
        f"expected matrices and a positive rank, got {x.shape}, {time_weights.shape} and {op['rank']}",
    )
    if not is_quantized(x):
        total = _apply_time_filter(op, create_linear_map(feature_weights)(x), get_float_weights(time_weights))
        return apply_activation(add_bias(total, get_optional_operand(bias)), op["fused_activation_function"])

    # LiteRT's integer kernel applies no activation.
    accumulators = hlo.dot(
        get_storage(x),
        get_storage(feature_weights),
        ([1], [1]),
        result_element=I32,
        zero_points=(get_quantized_type(x).zero_point, 0),
    )
    features = rescale(accumulators, quantize_multiplier(get_scale(x) * get_scale(feature_weights) / get_scale(state)))
    total = _apply_time_filter(
        op, narrow_to_storage(features, get_quantized_type(state)), hlo.convert(get_storage(time_weights), I32)
    )
    rescale_factor, type = (
        quantize_multiplier(get_scale(state) * get_scale(time_weights) / get_scale(op.result)),
        get_quantized_type(op.result),
    )
    return cast_from_storage(
        narrow_to_storage(rescale(add_bias(total, get_optional_operand(get_storage(bias))), rescale_factor), type), type
    )


def _apply_time_filter(op: Operation, features: Value, weights: Value) -> Value:
    """Shifts `features` into the state, and applies the time filter `weights` to the new state."""
    state, batch, (filters, length) = op.operands[4], features.shape[0], weights.shape
    previous = hlo.slice_axis(hlo.reshape(get_storage(state), (batch, filters, length)), 2, 1, length)
    history = hlo.concatenate([previous, hlo.expand_dims(features, 2)], 2)
    update_state(state, history)
    products = hlo.convert(history, weights.scalar) * weights
    return hlo.reduce(hlo.reshape(products, (batch, filters // op["rank"], op["rank"] * length)), [2])

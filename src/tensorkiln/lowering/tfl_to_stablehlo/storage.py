"""Constants, and the casts between quantized types and their storage."""

from collections.abc import Sequence

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Operation, Trait, Value, create_op, insert_before
from tensorkiln.ir.types import I8, I16, U8, Quantized, Tensor, Type, get_storage_type, make_quantized_type
from tensorkiln.lowering.tfl_to_stablehlo.common import cast_from_storage, get_storage, is_quantized
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()

# These only move or select elements, so they can operate on the stored integers.
_MOVEMENT_OPS = """reshape broadcast_to squeeze expand_dims transpose reverse_v2 reverse_sequence tile concatenation
    pack unpack split split_v slice strided_slice dynamic_update_slice padv2 mirror_pad dilate space_to_depth
    depth_to_space batch_to_space_nd matrix_diag matrix_set_diag resize_nearest_neighbor gather gather_nd
    embedding_lookup hashtable_lookup scatter_nd sparse_to_dense topk_v2 unique where select select_v2 maximum minimum
    reduce_max reduce_min arg_max arg_min shape rank zeros_like fill one_hot densify cast bitcast"""
MOVEMENT_OPS = [f"tfl.{name}" for name in _MOVEMENT_OPS.split()]

# LiteRT also computes these on the stored integers, ignoring the scales.
_UNSCALED_OPS = ("tfl.floor_div", "tfl.floor_mod", "tfl.reduce_window", "tfl.bitwise_xor", "tfl.right_shift")

# These are undefined for non-quantized integers.
_REAL_VALUED_OPS = """sqrt rsqrt exp log sin cos atan2 logistic tanh elu gelu hard_swish leaky_relu fake_quant softmax
    log_softmax l2_normalization l2_pool_2d local_response_normalization average_pool_2d resize_bilinear"""

# The rules for these ops handle quantized values.
_QUANTIZATION_AWARE_OPS = {"while", "if", "yield", "read_variable", "assign_variable", "pad", "space_to_batch_nd"}


def erase_quantization(type: Type) -> Type:
    if isinstance(type, Tensor) and isinstance(type.element, Quantized):
        return Tensor(type.shape, type.element.storage)
    return type


@RULES.on("tfl.pseudo_const", "tfl.pseudo_qconst", "arith.constant")
def _lower_constant(op: Operation) -> Value | None:
    if get_storage_type(op.result.element) is None:
        return None
    return cast_from_storage(hlo.constant(op["value"], op.result.scalar), op.result.element)


@RULES.on("quant.scast")
def _simplify_storage_cast(op: Operation) -> Value | None:
    """Updates the shape of a cast that was built before its operand was lowered, or cancels it."""
    (x,) = op.operands
    if not is_quantized(op.result):
        return get_storage(x) if x.get_defining_op("quant.scast") or not is_quantized(x) else None
    return None if x.partial_shape == op.result.partial_shape else cast_from_storage(x, op.result.element)


@RULES.on(*MOVEMENT_OPS, *_UNSCALED_OPS, "tk.read_state", "tk.write_state")
def _rewrite_on_storage(op: Operation) -> Sequence[Value] | None:
    if not any(map(is_quantized, op.operands + op.results)):
        return None
    types = [erase_quantization(result.type) for result in op.results]
    replacement = create_op(op.name, list(map(get_storage, op.operands)), types, dict(op.attributes))
    return [cast_from_storage(new, old.element) for new, old in zip(replacement.results, op.results, strict=True)]


@RULES.on("*")
def _reject_quantized(op: Operation) -> Sequence[Value] | None:
    """Rejects quantized values, since the later rules would treat the stored integers as real values.

    LiteRT does exactly that for 32 bits or more, where old converters left scales on indices and shapes.
    """
    if op.dialect not in ("tfl", "stablehlo") or op.name.removeprefix("tfl.") in _QUANTIZATION_AWARE_OPS:
        return None
    if any(is_quantized(x) and (x.scalar.bits < 32 or op.dialect != "tfl") for x in op.operands + op.results):
        raise op.make_unsupported_error(format_type_combination(op))
    return _rewrite_on_storage(op)


@RULES.on(*(f"tfl.{name}" for name in _REAL_VALUED_OPS.split()))
def _reject_integers(op: Operation) -> None:
    kinds = "fc" if Trait.ELEMENTWISE in op.definition.traits and op.name != "tfl.fake_quant" else "f"
    if op.operands[0].scalar.kind not in kinds:
        raise op.make_unsupported_error(format_type_combination(op))


def assume_unit_scale(op: Operation) -> None:
    """LiteRT averages narrow integers like quantized ones, whether or not they have a scale."""
    if op.name in ("tfl.average_pool_2d", "tfl.resize_bilinear") and op.operands[0].element in (I8, U8, I16):
        x, *other_operands = op.operands
        element = make_quantized_type(x.scalar, 1.0)
        with insert_before(op):
            replacement = create_op(
                op.name, [cast_from_storage(x, element), *other_operands], [Tensor(None, element)], op.attributes
            )
            op.replace([get_storage(replacement.result)] * len(op.results))


def format_type_combination(op: Operation) -> str:
    def format_types(values: Sequence[Value]) -> str:
        return ", ".join(f"quantized {x.scalar}" if is_quantized(x) else str(x.element) for x in values[:24])

    return f"the combination of types ({format_types(op.operands)}) -> ({format_types(op.results)})"

"""Constant folding of `tfl` ops, by lowering them to StableHLO, whose builders fold constants."""

from collections.abc import Sequence

from tensorkiln.dialects import func, tfl
from tensorkiln.errors import ModelError
from tensorkiln.evaluate.folding import fold_op
from tensorkiln.ir import Operation, Value, build_value, insert_op
from tensorkiln.ir.types import F32, Array, Quantized, Tensor
from tensorkiln.rewrite import RuleSet

MAX_ADDED_BYTES = 1 << 12  # the maximum file size increase from folding one op

RULES = RuleSet()
DEQUANTIZATION_RULES = RuleSet()  # dequantizes constant weights, before the module is quantized again


def _evaluate_by_lowering(op: Operation, operands: Sequence[Array]) -> list[Array] | None:
    from tensorkiln.lowering.tfl_to_stablehlo.legalize import legalize

    def build_body() -> Sequence[Value]:
        mapping: dict[Value, Value] = {}
        copies = [insert_op(original.clone(mapping)) for original in (*(x.op for x in op.operands if x.op), op)]
        return copies[-1].results

    function = func.define_function(module := func.create_module(), "main", (), build_body)
    try:
        legalize(module)
    except ModelError:
        return None  # the error is reported at run time, if the op executes
    arrays = [array for result in function.body.terminator.operands if (array := result.constant) is not None]
    return arrays if len(arrays) == len(op.results) else None


@RULES.on("arith.constant")
def _convert_constant(op: Operation) -> Value:
    return tfl.constant(op["value"], op.result.element)


@RULES.on("tfl.densify")
def _fold_densify(op: Operation) -> Value:
    return op.operands[0]  # the reader has already densified the constant


@RULES.on("*")
def _fold_constant_op(op: Operation) -> Sequence[Value] | None:
    if op.dialect != "tfl" or not op.operands or op.regions or op.has_effect or op.name == "tfl.dequantize":
        return None
    return fold_op(op, _evaluate_by_lowering, tfl.constant, MAX_ADDED_BYTES)


@DEQUANTIZATION_RULES.on("tfl.dequantize")
def _fold_dequantize(op: Operation) -> Sequence[Value] | None:
    return fold_op(op, _evaluate_by_lowering, tfl.constant)


@DEQUANTIZATION_RULES.on("tfl.conv_2d", "tfl.depthwise_conv_2d", "tfl.fully_connected", "tfl.batch_matmul")
def _dequantize_hybrid_weights(op: Operation) -> Value | None:
    x, weights, *other_operands = op.operands
    if x.element is not F32 or weights.constant is None or not isinstance(weights.element, Quantized):
        return None
    if op.attributes.get("quant_spec"):  # the weights' type does not describe their encoding
        return None
    float_weights = build_value("tfl.dequantize", weights, type=Tensor(weights.shape, F32))
    return build_value(op.name, x, float_weights, *other_operands, type=op.result.type, **op.attributes)

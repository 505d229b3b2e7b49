"""Arithmetic on 16-bit floats and sub-byte integers becomes arithmetic on f32 and bytes, between conversions.

This pass also makes conversions explicit for ops whose operands and results differ in width.
"""

from collections.abc import Sequence

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Trait, Value, create_op
from tensorkiln.ir.types import BOOL, I32, Tensor, get_integer_type
from tensorkiln.rewrite import RuleSet
from tensorkiln.transforms.decompose.predicates import COMBINING, has_mixed_types, is_resizing_bitcast

NOT_WIDENED = {"stablehlo.convert", "stablehlo.select", "stablehlo.reduce_precision", "tk.lookup"}
ZERO_EXTENDED = {"stablehlo.shift_right_logical", "stablehlo.popcnt", "stablehlo.count_leading_zeros"}
CONTRACTIONS = ("stablehlo.dot_general", "stablehlo.convolution", "tk.quantized_dot", "tk.quantized_convolution")
EXACT_COMBINERS = {"stablehlo.maximum", "stablehlo.minimum"}

RULES = RuleSet()


def widen_types(module: Operation) -> None:
    RULES.apply(module)


def _is_narrow(op: Operation) -> bool:
    return any(value.scalar.arithmetic is not value.scalar for value in (*op.operands, *op.results))


def _widen_value(x: Value) -> Value:
    return hlo.convert(x, x.scalar.arithmetic)


@RULES.on(*CONTRACTIONS)
def _widen_contraction(op: Operation) -> Value | None:
    if not (_is_narrow(op) or has_mixed_types(op)):
        return None
    accumulator_type = I32 if op.result.scalar is BOOL else op.result.scalar.arithmetic
    operands = [hlo.convert(x, accumulator_type) if has_mixed_types(op) else _widen_value(x) for x in op.operands]
    return hlo.convert(
        hlo.build_checked(op.name, operands, Tensor(None, accumulator_type), **op.attributes), op.result.scalar
    )


@RULES.on("stablehlo.bitcast_convert")
def _regroup_bits(op: Operation) -> Value | None:
    """Uses shifts, so that the least significant part is first on every target, and parts may be sub-byte."""
    if not is_resizing_bitcast(op):
        return None
    source, target = (
        BOOL if x.scalar is BOOL else get_integer_type(x.scalar.bits, False) for x in (*op.operands, op.result)
    )
    narrow_bits, wide_bits = sorted((source.bits, target.bits))
    word, bit_offsets = get_integer_type(wide_bits, False).arithmetic, range(0, wide_bits, narrow_bits)
    x = hlo.convert(hlo.bitcast(op.operands[0], source), word)
    if source.bits == wide_bits:
        x = hlo.expand_dims(x, -1) >> hlo.constant(bit_offsets, word) & (1 << narrow_bits) - 1
    else:
        x = hlo.reduce(x << hlo.constant(bit_offsets, word), [-1], "or")
    return hlo.bitcast(hlo.convert(hlo.reshape(x, op.result.shape), target), op.result.scalar)


@RULES.on("stablehlo.iota")
def _widen_iota(op: Operation) -> Value | None:
    return hlo.convert(hlo.iota(op.result.shape, op["iota_dimension"]), op.result.scalar) if _is_narrow(op) else None


@RULES.on(*COMBINING)
def _promote_operands(op: Operation) -> Sequence[Value] | None:
    """A region may compute in wider types than the operands have."""
    if not has_mixed_types(op):
        return None
    elements, count = [result.scalar for result in op.results], len(op.results)
    inputs, trailing = (
        list(map(hlo.convert, group, elements)) for group in (op.operands[:count], op.operands[-count:])
    )
    operands = [*inputs, *op.operands[count:-count], *trailing]
    return create_op(op.name, operands, None, op.attributes, [op.regions[0].clone({})]).results


@RULES.on("stablehlo.reduce", "stablehlo.reduce_window")
def _widen_reduction(op: Operation) -> Value | None:
    """Rounds a simple reduction once, at the end. Window sums and other regions still round at each step."""
    combine = op.body.first
    if not (combine and _is_narrow(op) and len(op.results) == 1 and op.body.terminator.operands == combine.results):
        return None
    is_sum_or_product = combine.name in ("stablehlo.add", "stablehlo.multiply") and op.name == "stablehlo.reduce"
    if set(combine.operands) != set(op.body.arguments) or not (is_sum_or_product or combine.name in EXACT_COMBINERS):
        return None
    wide = op.result.scalar.arithmetic
    operands, body = [hlo.convert(x, wide) for x in op.operands], hlo.build_scalar_body([wide] * 2, combine.name)
    return hlo.convert(create_op(op.name, operands, None, op.attributes, [body]).result, op.result.scalar)


@RULES.on("*")
def _widen_elementwise(op: Operation) -> Value | None:
    if Trait.ELEMENTWISE not in op.definition.traits or op.name in NOT_WIDENED or not _is_narrow(op):
        return None
    (first, *other_operands), bits = map(_widen_value, op.operands), op.operands[0].scalar.bits
    if op.name in ZERO_EXTENDED:
        require(first.scalar.is_integer, f"expected integers, got {first.element}")
        first &= (1 << bits) - 1
    elif op.name == "stablehlo.shift_right_arithmetic" and first.scalar.kind == "u":
        first = hlo.apply_op(op.name, first << 8 - bits, 8 - bits)
    result = create_op(op.name, [first, *other_operands], None, op.attributes).result
    return hlo.convert(result - (8 - bits) if op.name == "stablehlo.count_leading_zeros" else result, op.result.scalar)

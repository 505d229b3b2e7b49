"""Extensions to StableHLO: the compiled ops that it cannot express efficiently."""

from tensorkiln.dialects.stablehlo import CONVOLUTION_ATTRIBUTES, DOT_ATTRIBUTES, ELEMENTWISE, shapes
from tensorkiln.ir import REQUIRED, Operation, Trait, make_declarer
from tensorkiln.ir.types import I32, Tensor, Type, get_scalar_type


def _infer_requantize(op: Operation) -> Type:
    return Tensor(shapes.get_common_shape(op.operands), I32)


def _infer_lookup(op: Operation) -> Type:
    (index,), table = op.operands, op["table"]
    shapes.require(
        index.scalar.is_integer and table.shape == (1 << index.scalar.bits,),
        f"expected integer indices and one table entry per index value, got {index.element} and shape {table.shape}",
    )
    return Tensor(index.shape, get_scalar_type(table.dtype))


def _infer_transform(op: Operation) -> Type:
    x, matrix = op.operands[0], op["matrix"]
    shapes.require(
        x.rank == 5 and {*map(len, matrix)} == {x.shape[1]} == {x.shape[3]},
        f"expected rank 5 with axes 1 and 3 equal to the matrix's row lengths {[*map(len, matrix)]}, got {x.shape}",
    )
    return Tensor((x.shape[0], len(matrix), x.shape[2], len(matrix), x.shape[4]), x.element)


def _infer_spatial_tiles(op: Operation) -> Type:
    (tile,), counts = op.body.terminator.operands, op["counts"]
    actual = [x.type for x in op.body.arguments]
    shapes.require(actual == [Tensor((), I32)] * len(counts), f"expected {len(counts)} i32 arguments, got {actual}")
    repeats = (*counts, *[1] * (tile.rank - len(counts)))
    return Tensor(tuple(count * extent for count, extent in zip(repeats, tile.shape, strict=True)), tile.element)


op = make_declarer("tk")

# x * multiplier * 2**(shift - 31) as an i32, where x is an i32 and the multiplier is not negative.
#   "double": (x << max(shift, 0)) * multiplier / 2**31, rounded half up, and then
#             that / 2**max(-shift, 0), rounded half away from zero
#   "single": the exact product, rounded half up; here x may also be an i64, and the product wraps at 64 bits
op("requantize", "x multiplier shift", _infer_requantize, ELEMENTWISE, rounding=REQUIRED)

# The high half of the product of two i32. Requantization lowers to this.
op("multiply_high", "x y", shapes.infer_same, ELEMENTWISE)

# A small matrix applied along axes 1 and 3 of a tensor of rank 5. Winograd convolution lowers to this.
op("transform", "x", _infer_transform, matrix=REQUIRED)

# The output transform of a float convolution of the padded `image` by the constant 3x3 `taps`, in which -0.0 is an
# absent tap. Pixels that a NaN, an infinity or an outlier outside their window would corrupt are summed directly.
op("guarded_transform", "x image taps", _infer_transform, matrix=REQUIRED)

# A float convolution in which a weight of -0.0 is an absent tap: it contributes 0, even for a NaN or infinite input.
op("sparse_convolution", "x kernel", shapes.infer_convolution, **CONVOLUTION_ATTRIBUTES)

# A grid of equal spatial tiles. The region computes one from its indices along the leading axes. Tile-and-fuse
# produces this.
op("spatial_tiles", "", _infer_spatial_tiles, Trait.KERNEL_REGIONS, regions=1, counts=REQUIRED)

# table[x - minimum of x's type], for an x of 8 or 16 bits.
op("lookup", "x", _infer_lookup, ELEMENTWISE, table=REQUIRED)

# StableHLO's contractions on (lhs - lhs_zero_point) and (rhs - rhs_zero_point), computed in the result's type.
# Padding and dilation add zeros after the subtraction.
op("quantized_dot", "lhs rhs", shapes.infer_dot_general, lhs_zero_point=0, rhs_zero_point=0, **DOT_ATTRIBUTES)
op(
    "quantized_convolution",
    "x kernel",
    shapes.infer_convolution,
    lhs_zero_point=0,
    rhs_zero_point=0,
    **CONVOLUTION_ATTRIBUTES,
)

# x, of which only the first `used` elements along `axis` are defined.
op("prefix", "x dynamic_size", lambda op: op.operands[0].type, axis=REQUIRED)

# A new tensor with undefined contents. No two results alias.
op("uninitialized", "", None, Trait.EFFECT)

# Aborts the call with `message` unless every element of the condition is true.
op("check", "condition", lambda op: (), Trait.EFFECT, message=REQUIRED)

# A tensor that persists across calls. `state` is a module-level op, and `initial` is the value after a reset.
op("state", "", lambda op: (), Trait.EFFECT, name=REQUIRED, initial=REQUIRED)
op("read_state", "", None, Trait.EFFECT, name=REQUIRED)
op("write_state", "value", lambda op: (), Trait.EFFECT, name=REQUIRED)

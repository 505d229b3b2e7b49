"""StableHLO: the op set that is compiled to kernels.

Attributes have the specification's names, and are flat ints, strings and tuples; None means "all 1" for strides
and dilations, and "all 0" for padding. A convolution's dimension numbers are three tuples of axes:
(batch, feature, spatial...) for input and output, and (output feature, input feature, spatial...) for the kernel.
"""

from tensorkiln.dialects.stablehlo import shapes
from tensorkiln.ir import REQUIRED, Trait, make_declarer

ELEMENTWISE = Trait.ELEMENTWISE
COMMUTATIVE = Trait.ELEMENTWISE | Trait.COMMUTATIVE
CONTROL_FLOW = ("stablehlo.while", "stablehlo.if", "stablehlo.case")
DOT_ATTRIBUTES = {f"{side}_{role}_dimensions": () for role in ("batching", "contracting") for side in ("lhs", "rhs")}
CONVOLUTION_ATTRIBUTES = {
    **dict.fromkeys(("input_layout", "kernel_layout", "output_layout"), REQUIRED),
    **dict.fromkeys(("window_strides", "padding", "lhs_dilation", "rhs_dilation", "window_reversal")),
    **dict.fromkeys(("feature_group_count", "batch_group_count"), 1),
}

op = make_declarer("stablehlo")

# fmt: off
op("constant", "", shapes.infer_constant, Trait.CONSTANT, value=REQUIRED)
op("iota", "", shapes.infer_iota, iota_dimension=REQUIRED)

# Elementwise.
op("negate sign", "x:number", shapes.infer_same, ELEMENTWISE)
op("not popcnt count_leading_zeros", "x:integral", shapes.infer_same, ELEMENTWISE)
op("ceil floor round_nearest_afz round_nearest_even", "x:ordered", shapes.infer_same, ELEMENTWISE)
op("sqrt rsqrt cbrt exponential exponential_minus_one exp2 log log_plus_one log2", "x", shapes.infer_same, ELEMENTWISE)
op("logistic tanh sine cosine tan", "x", shapes.infer_same, ELEMENTWISE)
op("abs real imag", "x", shapes.infer_component, ELEMENTWISE)
op("is_finite", "x", shapes.infer_boolean, ELEMENTWISE)
op("convert", "x", shapes.infer_convert, ELEMENTWISE)  # float to integer truncates and saturates; NaN becomes 0
op("bitcast_convert", "x", shapes.infer_bitcast)
op("reduce_precision", "x:float", shapes.infer_reduce_precision, ELEMENTWISE,
   exponent_bits=REQUIRED, mantissa_bits=REQUIRED)
op("add multiply maximum minimum", "x y", shapes.infer_same, COMMUTATIVE)
op("and or xor", "x:integral y", shapes.infer_same, COMMUTATIVE)
op("subtract power atan2", "x:number y", shapes.infer_same, ELEMENTWISE)
op("divide remainder", "x y", shapes.infer_same, ELEMENTWISE)  # for integers, x / 0 has all bits set and x % 0 is x
op("shift_left shift_right_arithmetic shift_right_logical", "x:integral y", shapes.infer_same, ELEMENTWISE)
op("fma", "x y z", shapes.infer_same, ELEMENTWISE)  # x * y + z, rounded once
op("complex", "real imaginary", shapes.infer_complex, ELEMENTWISE)
op("compare", "x y", shapes.infer_boolean, ELEMENTWISE, comparison_direction=REQUIRED, compare_type=None)
op("select", "predicate on_true on_false", shapes.infer_select, ELEMENTWISE)
op("clamp", "low x high", shapes.infer_clamp, ELEMENTWISE)

# Data movement.
op("reshape", "x", shapes.infer_reshape)
op("broadcast_in_dim", "x", shapes.infer_broadcast, broadcast_dimensions=REQUIRED)
op("transpose", "x", shapes.infer_transpose, permutation=REQUIRED)
op("reverse", "x", shapes.infer_reverse, dimensions=REQUIRED)
op("slice", "x", shapes.infer_slice, start_indices=REQUIRED, limit_indices=REQUIRED, strides=REQUIRED)
op("concatenate", "first rest*", shapes.infer_concatenate, dimension=REQUIRED)
op("pad", "x padding_value", shapes.infer_pad,
   edge_padding_low=REQUIRED, edge_padding_high=REQUIRED, interior_padding=REQUIRED)
op("dynamic_slice", "x starts*", shapes.infer_dynamic_slice, slice_sizes=REQUIRED)  # starts are clamped
op("dynamic_update_slice", "x update starts*", shapes.infer_dynamic_update_slice)
op("gather", "x indices", shapes.infer_gather,
   offset_dims=(), collapsed_slice_dims=(), operand_batching_dims=(), start_indices_batching_dims=(),
   start_index_map=(), index_vector_dim=0, slice_sizes=REQUIRED)
op("scatter", "inputs* indices updates*", shapes.infer_scatter, Trait.KERNEL_REGIONS, regions=1,
   update_window_dims=(), inserted_window_dims=(), input_batching_dims=(), scatter_indices_batching_dims=(),
   scatter_dims_to_operand_dims=(), index_vector_dim=0)
op("sort", "first rest*", shapes.infer_sort, Trait.KERNEL_REGIONS, regions=1, dimension=-1, is_stable=False)

# Reductions and contractions.
op("reduce", "inputs* initial*", shapes.infer_reduce, Trait.KERNEL_REGIONS, regions=1, dimensions=REQUIRED)
op("reduce_window", "inputs* initial*", shapes.infer_reduce_window, Trait.KERNEL_REGIONS, regions=1,
   window_dimensions=REQUIRED, window_strides=None, base_dilations=None, window_dilations=None, padding=None)
op("select_and_scatter", "x source initial", shapes.infer_select_and_scatter, Trait.KERNEL_REGIONS, regions=2,
   window_dimensions=REQUIRED, window_strides=None, padding=None)
op("dot_general", "lhs rhs", shapes.infer_dot_general, **DOT_ATTRIBUTES)
op("convolution", "x kernel", shapes.infer_convolution, **CONVOLUTION_ATTRIBUTES)
op("fft", "x", shapes.infer_fft, fft_type=REQUIRED, fft_length=REQUIRED)

# Control flow. Regions may capture values.
op("while", "carried*", shapes.infer_while, regions=2)  # the condition, then the body
op("if", "predicate", shapes.infer_branches, regions=2)
op("case", "index", shapes.infer_branches, regions=None)
op("return", "values*", None, Trait.TERMINATOR)
op("composite", "arguments*", None, regions=None,  # its regions are only hints: the decomposition defines it
   name=REQUIRED, decomposition=REQUIRED, composite_attributes=None)
op("optimization_barrier", "values*", shapes.infer_operand_types)
# fmt: on

"""The StableHLO ops that never reach a kernel generator, because `transforms.decompose` decomposes them."""

from tensorkiln.dialects.stablehlo import CONVOLUTION_ATTRIBUTES, shapes
from tensorkiln.ir import OPS, REQUIRED, Trait, make_declarer

op = make_declarer("stablehlo")

# fmt: off
op("tuple", "values*")
op("get_tuple_element", "tuple", index=REQUIRED)
op("custom_call", "arguments*", None, Trait.EFFECT, call_target_name=REQUIRED)
op("map", "first rest*", None, Trait.KERNEL_REGIONS, regions=1)
op("replica_id partition_id")

op("batch_norm_inference", "x scale offset mean variance", epsilon=REQUIRED, feature_index=REQUIRED)
op("batch_norm_training", "x scale offset", epsilon=REQUIRED, feature_index=REQUIRED)
op("batch_norm_grad", "x scale mean variance gradient", epsilon=REQUIRED, feature_index=REQUIRED)
op("cholesky", "a", shapes.infer_same, lower=False)
op("triangular_solve", "a b", left_side=REQUIRED, lower=REQUIRED, unit_diagonal=REQUIRED, transpose_a=REQUIRED)
op("rng_bit_generator", "state", rng_algorithm=REQUIRED)
op("uniform_quantize uniform_dequantize", "x")

# Shapes as operands, which must be constants once the arguments' shapes are static.
op("get_dimension_size", "x", dimension=REQUIRED)
op("dynamic_reshape", "x shape")
op("dynamic_iota", "shape", iota_dimension=REQUIRED)
op("dynamic_broadcast_in_dim", "x shape", broadcast_dimensions=REQUIRED)
op("dynamic_pad", "x padding_value low high interior")
op("real_dynamic_slice", "x starts limits strides")
op("dynamic_gather", "x indices sizes", **{**OPS["stablehlo.gather"].attributes, "slice_sizes": None})
op("dynamic_conv", "x kernel padding", **CONVOLUTION_ATTRIBUTES)

# Deprecated ops.
op("dot", "lhs rhs")
op("broadcast", "x", broadcast_sizes=REQUIRED)
op("torch_index_select", "x indices", dim=REQUIRED, batch_dims=REQUIRED)
# fmt: on

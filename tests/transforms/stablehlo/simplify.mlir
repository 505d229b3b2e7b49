// RUN: tensorkiln opt -p stablehlo-simplify --split-input-file | filecheck

// CHECK-LABEL: @transposes_cancel
// CHECK-NEXT:    return %arg0
func.func @transposes_cancel(%x: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %a = stablehlo.transpose %x, dims = [2, 0, 1] : (tensor<2x3x4xf32>) -> tensor<4x2x3xf32>
  %b = stablehlo.transpose %a, dims = [1, 2, 0] : (tensor<4x2x3xf32>) -> tensor<2x3x4xf32>
  return %b : tensor<2x3x4xf32>
}

// -----

// CHECK-LABEL: @integer_offsets_cancel
// CHECK-NEXT:    return %arg0
func.func @integer_offsets_cancel(%x: tensor<4xi32>) -> tensor<4xi32> {
  %c = stablehlo.constant dense<7> : tensor<4xi32>
  %a = stablehlo.add %c, %x : tensor<4xi32>
  %b = stablehlo.subtract %a, %c : tensor<4xi32>
  return %b : tensor<4xi32>
}

// -----

// CHECK-LABEL: @float_offsets_are_preserved
// CHECK:         stablehlo.add
// CHECK:         stablehlo.add
func.func @float_offsets_are_preserved(%x: tensor<4xf32>) -> tensor<4xf32> {
  %c = stablehlo.constant dense<7.0> : tensor<4xf32>
  %a = stablehlo.add %x, %c : tensor<4xf32>
  %b = stablehlo.subtract %a, %c : tensor<4xf32>
  return %b : tensor<4xf32>
}

// -----

// CHECK-LABEL: @rounding_to_half_is_preserved
// CHECK:         tensor<4xf16>
func.func @rounding_to_half_is_preserved(%x: tensor<4xf32>) -> tensor<4xf32> {
  %a = stablehlo.convert %x : (tensor<4xf32>) -> tensor<4xf16>
  %b = stablehlo.convert %a : (tensor<4xf16>) -> tensor<4xf32>
  return %b : tensor<4xf32>
}

// -----

// CHECK-LABEL: @computed_once_then_broadcast
// CHECK-NEXT:    stablehlo.rsqrt %arg0 : tensor<4xf32>
// CHECK-NEXT:    stablehlo.broadcast_in_dim
func.func @computed_once_then_broadcast(%x: tensor<4xf32>) -> tensor<4x9xf32> {
  %a = stablehlo.broadcast_in_dim %x, dims = [0] : (tensor<4xf32>) -> tensor<4x9xf32>
  %b = stablehlo.rsqrt %a : tensor<4x9xf32>
  return %b : tensor<4x9xf32>
}

// -----

// CHECK-LABEL: @equal_ops_are_shared
// CHECK-NEXT:    %0 = stablehlo.tanh
// CHECK-NEXT:    stablehlo.multiply %0, %0
func.func @equal_ops_are_shared(%x: tensor<4xf32>) -> tensor<4xf32> {
  %a = stablehlo.tanh %x : tensor<4xf32>
  %b = stablehlo.tanh %x : tensor<4xf32>
  %c = stablehlo.multiply %a, %b : tensor<4xf32>
  return %c : tensor<4xf32>
}

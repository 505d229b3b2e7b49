// RUN: tensorkiln opt -p dispatch-form --split-input-file | filecheck

// Elementwise ops fuse with their producer, and a transpose folds into the layout of a view.
// CHECK:      %[[IN:.*]] = "dispatch.input"() {bytes = 48 : i64, index = 0 : i64}
// CHECK-NOT:  dispatch.alloc
// CHECK:      "dispatch.view"(%[[IN]]) {axes = {{\[\[}}4, 1], [3, 4]]}
// CHECK:      "dispatch.run"
// CHECK:        stablehlo.tanh
// CHECK:        stablehlo.reduce
// CHECK:        stablehlo.negate
// CHECK:      generator = "reduction"
// CHECK-NOT:  dispatch.run
func.func @main(%x: tensor<3x4xf32>, %y: tensor<4x3xf32>) -> tensor<4xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %t = stablehlo.transpose %x, dims = [1, 0] : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %a = stablehlo.tanh %t : tensor<4x3xf32>
  %s = stablehlo.reduce(%a init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<4x3xf32>, tensor<f32>) -> tensor<4xf32>
  %n = stablehlo.negate %s : tensor<4xf32>
  return %n : tensor<4xf32>
}

// -----

// The operands of a concatenation are computed directly in the output.
// CHECK:      %[[OUT:.*]] = "dispatch.output"
// CHECK:      "dispatch.view"(%[[OUT]]) {axes = {{\[\[}}4, 1]]}
// CHECK:        stablehlo.abs
// CHECK:      "dispatch.view"(%[[OUT]]) {axes = {{\[\[}}4, 1]], offset = 4 : i64}
// CHECK:        stablehlo.negate
// CHECK-NOT:  dispatch.copy
func.func @main(%x: tensor<4xf32>) -> tensor<8xf32> {
  %a = stablehlo.abs %x : tensor<4xf32>
  %n = stablehlo.negate %x : tensor<4xf32>
  %y = stablehlo.concatenate %a, %n, dim = 0 : (tensor<4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

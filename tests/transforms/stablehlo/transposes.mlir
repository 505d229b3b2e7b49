// RUN: tensorkiln opt -p stablehlo-sink-transposes | filecheck

// CHECK-NOT: stablehlo.transpose
// CHECK:     stablehlo.broadcast_in_dim %arg1, dims = [2]
// CHECK:     stablehlo.pad {{.*}} low = [1, 0, 0], high = [0, 2, 0]
// CHECK:     stablehlo.reduce{{.*}} dimensions = [0]
// CHECK-NOT: stablehlo.transpose
func.func @main(%x: tensor<4x5x3xf32>, %bias: tensor<3xf32>) -> tensor<7x3xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %first = stablehlo.transpose %x, dims = [2, 0, 1] : (tensor<4x5x3xf32>) -> tensor<3x4x5xf32>
  %broadcast = stablehlo.broadcast_in_dim %bias, dims = [0] : (tensor<3xf32>) -> tensor<3x4x5xf32>
  %sum = stablehlo.add %first, %broadcast : tensor<3x4x5xf32>
  %padded = stablehlo.pad %sum, %zero, low = [0, 1, 0], high = [0, 0, 2], interior = [0, 0, 0]
    : (tensor<3x4x5xf32>, tensor<f32>) -> tensor<3x5x7xf32>
  %total = stablehlo.reduce(%padded init: %zero) applies stablehlo.add across dimensions = [1]
    : (tensor<3x5x7xf32>, tensor<f32>) -> tensor<3x7xf32>
  %last = stablehlo.transpose %total, dims = [1, 0] : (tensor<3x7xf32>) -> tensor<7x3xf32>
  return %last : tensor<7x3xf32>
}

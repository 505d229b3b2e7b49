// RUN: tensorkiln opt --split-input-file | filecheck

// The older assembly format, with dense arrays of axes, prints in the current format.
// CHECK-LABEL: @movement
// CHECK-NEXT: stablehlo.transpose %arg0, dims = [1, 0] : (tensor<2x3xf32>) -> tensor<3x2xf32>
// CHECK-NEXT: stablehlo.slice %0 [0:3:2, 1:2] : (tensor<3x2xf32>) -> tensor<2x1xf32>
// CHECK-NEXT: stablehlo.constant dense<0xFF800000> : tensor<f32>
// CHECK-NEXT: stablehlo.pad %1, %2, low = [0, -1], high = [1, 1], interior = [0, 0]
// CHECK-NEXT: stablehlo.reduce(%3 init: %2) applies stablehlo.maximum across dimensions = [1]
// CHECK-NEXT: stablehlo.reduce_precision %4, format = e5m10 : tensor<3xf32>
func.func @movement(%x: tensor<2x3xf32>) -> tensor<3xf32> {
  %0 = "mhlo.transpose"(%x) {permutation = dense<[1, 0]> : tensor<2xi64>} : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %1 = stablehlo.slice %0 [0:3:2, 1:2] : (tensor<3x2xf32>) -> tensor<2x1xf32>
  %low = stablehlo.constant dense<0xFF800000> : tensor<f32>
  %2 = stablehlo.pad %1, %low, low = [0, -1], high = [1, 1], interior = [0, 0] : (tensor<2x1xf32>, tensor<f32>) -> tensor<3x1xf32>
  %3 = stablehlo.reduce(%2 init: %low) across dimensions = [1] : (tensor<3x1xf32>, tensor<f32>) -> tensor<3xf32>
   reducer(%a: tensor<f32>, %b: tensor<f32>) {
    %c = stablehlo.maximum %a, %b : tensor<f32>
    stablehlo.return %c : tensor<f32>
  }
  %4 = stablehlo.reduce_precision %3, format = e5m10 : tensor<3xf32>
  return %4 : tensor<3xf32>
}

// -----

// CHECK-LABEL: @contractions
// CHECK-NEXT: dim_numbers = [b, 0, f]x[o, 0, i]->[b, f, 0], window = {stride = [2], pad = {{\[\[}}1, 0]], reverse = [true]}
// CHECK-SAME: {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
// CHECK-NEXT: stablehlo.dot_general %0, %0, batching_dims = [0] x [0], contracting_dims = [1] x [1], precision = [HIGH, DEFAULT]
func.func @contractions(%x: tensor<1x8x2xf32>, %w: tensor<5x3x2xf32>) -> tensor<1x4x4xf32> {
  %0 = "stablehlo.convolution"(%x, %w) <{dimension_numbers = #stablehlo.conv<[b, 0, f]x[o, 0, i]->[b, f, 0]>,
    window_strides = array<i64: 2>, padding = dense<[[1, 0]]> : tensor<1x2xi64>, window_reversal = array<i1: true>}>
    : (tensor<1x8x2xf32>, tensor<5x3x2xf32>) -> tensor<1x5x4xf32>
  %1 = stablehlo.dot_general %0, %0, batching_dims = [0] x [0], contracting_dims = [1] x [1], precision = [HIGH, DEFAULT]
    : (tensor<1x5x4xf32>, tensor<1x5x4xf32>) -> tensor<1x4x4xf32>
  return %1 : tensor<1x4x4xf32>
}

// -----

// CHECK-LABEL: @structures
// CHECK-NEXT: #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1, 4>
// CHECK-NEXT: stablehlo.fft %0, type = RFFT, length = [4]
// CHECK-NEXT: "chlo.top_k"(%0) {k = 1 : i64}
// CHECK-NEXT: "stablehlo.custom_call"(%2#1) {call_target_name = "elsewhere"}
func.func @structures(%x: tensor<5x4xf32>, %i: tensor<2xi32>) {
  %0 = "stablehlo.gather"(%x, %i) {dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0],
    start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1, 4>} : (tensor<5x4xf32>, tensor<2xi32>) -> tensor<2x4xf32>
  %1 = stablehlo.fft %0, type = RFFT, length = [4] : (tensor<2x4xf32>) -> tensor<2x3xcomplex<f32>>
  %values, %indices = chlo.top_k(%0, k = 1) : tensor<2x4xf32> -> (tensor<2x1xf32>, tensor<2x1xi32>)
  stablehlo.custom_call @elsewhere(%indices) : (tensor<2x1xi32>) -> ()
  return
}

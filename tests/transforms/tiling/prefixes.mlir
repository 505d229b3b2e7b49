// RUN: tensorkiln opt -p stablehlo-order-axes -p tk-loop-over-prefixes --split-input-file | filecheck

// A dense layer takes six steps of both sequences at a time, and stops after the last step in use.
// CHECK-LABEL: @dense
// CHECK:       tk.uninitialized
// CHECK:       stablehlo.while
// CHECK:       stablehlo.dot_general {{.*}} -> tensor<1x12x8xf32>
// CHECK:       stablehlo.tanh {{.*}} tensor<2x6x8xf32>
// CHECK-NOT:   tk.prefix
func.func @dense(%x: tensor<2x256x4xf32>, %w: tensor<4x8xf32>, %used: tensor<i32>) -> tensor<2x256x8xf32> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [2] x [0] : (tensor<2x256x4xf32>, tensor<4x8xf32>) -> tensor<2x256x8xf32>
  %1 = stablehlo.tanh %0 : tensor<2x256x8xf32>
  %2 = "tk.prefix"(%1, %used) {axis = 1} : (tensor<2x256x8xf32>, tensor<i32>) -> tensor<2x256x8xf32>
  return %2 : tensor<2x256x8xf32>
}

// -----

// A window needs the rows around its own.
// CHECK-LABEL: @window
// CHECK:       stablehlo.while
// CHECK:       stablehlo.exponential {{.*}} tensor<25x16xf32>
// CHECK:       (tensor<25x16xf32>, tensor<f32>) -> tensor<12x16xf32>
func.func @window(%x: tensor<257x16xf32>, %used: tensor<i32>) -> tensor<128x16xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.exponential %x : tensor<257x16xf32>
  %1 = "stablehlo.reduce_window"(%0, %zero) ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %sum = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %sum : tensor<f32>
  }) {window_dimensions = array<i64: 3, 1>, window_strides = array<i64: 2, 1>} : (tensor<257x16xf32>, tensor<f32>) -> tensor<128x16xf32>
  %2 = "tk.prefix"(%1, %used) {axis = 0} : (tensor<128x16xf32>, tensor<i32>) -> tensor<128x16xf32>
  return %2 : tensor<128x16xf32>
}

// -----

// What another op needs whole stays outside.
// CHECK-LABEL: @shared
// CHECK:       stablehlo.exponential {{.*}} tensor<256x16xf32>
// CHECK:       stablehlo.while
// CHECK:       stablehlo.tanh {{.*}} tensor<12x16xf32>
func.func @shared(%x: tensor<256x16xf32>, %used: tensor<i32>) -> (tensor<256x16xf32>, tensor<256x16xf32>) {
  %0 = stablehlo.exponential %x : tensor<256x16xf32>
  %1 = stablehlo.tanh %0 : tensor<256x16xf32>
  %2 = "tk.prefix"(%1, %used) {axis = 0} : (tensor<256x16xf32>, tensor<i32>) -> tensor<256x16xf32>
  return %0, %2 : tensor<256x16xf32>, tensor<256x16xf32>
}

// -----

// A little work is not worth a loop.
// CHECK-LABEL: @small
// CHECK-NEXT:  stablehlo.tanh
// CHECK-NEXT:  return
func.func @small(%x: tensor<256xf32>, %used: tensor<i32>) -> tensor<256xf32> {
  %0 = stablehlo.tanh %x : tensor<256xf32>
  %1 = "tk.prefix"(%0, %used) {axis = 0} : (tensor<256xf32>, tensor<i32>) -> tensor<256xf32>
  return %1 : tensor<256xf32>
}

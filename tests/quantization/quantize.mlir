// RUN: tensorkiln opt -p tfl-prepare-quantize -p tfl-quantize --split-input-file | filecheck

// Ranges derive from fake-quant ops and from kernels, and propagate through a reshape. The sine has no integer kernel.
// CHECK-LABEL: @trained
// CHECK: %[[Q:.*]] = "tfl.quantize"(%arg0) {{.*}} -> tensor<4x!quant.uniform<i8:f32, 1.0e+00:-128>>
// CHECK: %[[R:.*]] = "tfl.reshape"(%[[Q]], {{.*}} -> tensor<2x2x!quant.uniform<i8:f32, 1.0e+00:-128>>
// CHECK: %[[T:.*]] = "tfl.tanh"(%[[R]]) {{.*}} -> tensor<2x2x!quant.uniform<i8:f32, 7.8125e-03>>
// CHECK: %[[D:.*]] = "tfl.dequantize"(%[[T]])
// CHECK: "tfl.sin"(%[[D]])
func.func @trained(%x: tensor<4xf32>) -> tensor<2x2xf32> {
  %shape = "tfl.pseudo_const"() {value = dense<2> : tensor<2xi32>} : () -> tensor<2xi32>
  %0 = "tfl.fake_quant"(%x) {min = 0.0 : f32, max = 255.0 : f32} : (tensor<4xf32>) -> tensor<4xf32>
  %1 = "tfl.reshape"(%0, %shape) : (tensor<4xf32>, tensor<2xi32>) -> tensor<2x2xf32>
  %2 = "tfl.tanh"(%1) : (tensor<2x2xf32>) -> tensor<2x2xf32>
  %3 = "tfl.sin"(%2) : (tensor<2x2xf32>) -> tensor<2x2xf32>
  return %3 : tensor<2x2xf32>
}

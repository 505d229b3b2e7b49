// RUN: tensorkiln opt -p tk-expand-requantize -p stablehlo-simplify | filecheck

// Before a ReLU, both roundings and the zero point become two adds, and the first can be folded into a bias.
// CHECK:      stablehlo.add
// CHECK:      tk.multiply_high
// CHECK:      stablehlo.add
// CHECK-NOT:  stablehlo.add
// CHECK:      stablehlo.shift_right_arithmetic
// CHECK-NOT:  stablehlo.add
// CHECK:      stablehlo.maximum
func.func @main(%narrow: tensor<4xi16>) -> tensor<4xi32> {
  %x = stablehlo.convert %narrow : (tensor<4xi16>) -> tensor<4xi32>
  %multiplier = stablehlo.constant dense<1500000000> : tensor<4xi32>
  %shift = stablehlo.constant dense<-8> : tensor<4xi32>
  %zero_point = stablehlo.constant dense<3> : tensor<4xi32>
  %a = "tk.requantize"(%x, %multiplier, %shift) {rounding = "double"} : (tensor<4xi32>, tensor<4xi32>, tensor<4xi32>) -> tensor<4xi32>
  %b = stablehlo.add %a, %zero_point : tensor<4xi32>
  %c = stablehlo.maximum %b, %zero_point : tensor<4xi32>
  return %c : tensor<4xi32>
}

func.func @main(%x: tensor<2x4xf32>) -> tensor<2x8xf32> {
  %w = "tfl.pseudo_const"() {value = dense<0.5> : tensor<8x4xf32>} : () -> tensor<8x4xf32>
  %b = "tfl.pseudo_const"() {value = dense<1.0> : tensor<8xf32>} : () -> tensor<8xf32>
  %y = "tfl.fully_connected"(%x, %w, %b) {fused_activation_function = "RELU"} : (tensor<2x4xf32>, tensor<8x4xf32>, tensor<8xf32>) -> tensor<2x8xf32>
  return %y : tensor<2x8xf32>
}

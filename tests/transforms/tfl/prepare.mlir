// RUN: tensorkiln opt -p tfl-prepare-tf -p tfl-legalize-tf -p tfl-optimize --split-input-file | filecheck

// CHECK-LABEL: @dilated
// CHECK-NOT: space_to_batch
// CHECK: "tfl.conv_2d"(%arg0, {{.*}}dilation_h_factor = 2 {{.*}}padding = "SAME"
// CHECK-NEXT: return
func.func @dilated(%x: tensor<1x7x7x1xf32>) -> tensor<1x7x7x1xf32> {
  %block = "tf.Const"() {value = dense<2> : tensor<2xi32>} : () -> tensor<2xi32>
  %paddings = "tf.Const"() {value = dense<[[2, 3], [2, 3]]> : tensor<2x2xi32>} : () -> tensor<2x2xi32>
  %crops = "tf.Const"() {value = dense<[[0, 1], [0, 1]]> : tensor<2x2xi32>} : () -> tensor<2x2xi32>
  %w = "tf.Const"() {value = dense<1.0> : tensor<3x3x1x1xf32>} : () -> tensor<3x3x1x1xf32>
  %b = "tf.Const"() {value = dense<1.0> : tensor<1xf32>} : () -> tensor<1xf32>
  %0 = "tf.SpaceToBatchND"(%x, %block, %paddings) : (tensor<1x7x7x1xf32>, tensor<2xi32>, tensor<2x2xi32>) -> tensor<4x6x6x1xf32>
  %1 = "tf.Conv2D"(%0, %w) {padding = "VALID", strides = [1, 1, 1, 1]} : (tensor<4x6x6x1xf32>, tensor<3x3x1x1xf32>) -> tensor<4x4x4x1xf32>
  %2 = "tf.BiasAdd"(%1, %b) : (tensor<4x4x4x1xf32>, tensor<1xf32>) -> tensor<4x4x4x1xf32>
  %3 = "tf.BatchToSpaceND"(%2, %block, %crops) : (tensor<4x4x4x1xf32>, tensor<2xi32>, tensor<2x2xi32>) -> tensor<1x7x7x1xf32>
  return %3 : tensor<1x7x7x1xf32>
}

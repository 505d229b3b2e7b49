// RUN: tensorkiln opt -p tfl-optimize --split-input-file | filecheck

// CHECK-LABEL: @batch_norm
// CHECK-DAG: dense<{{\[\[}}2.{{0*}}{{.*}}, 4.{{.*}}], [9.{{.*}}, {{1\.2.*|12\..*}}]]>
// CHECK: "tfl.fully_connected"(%arg0, {{.*}}fused_activation_function = "RELU"
// CHECK-NEXT: return
func.func @batch_norm(%x: tensor<?x2xf32>) -> tensor<?x2xf32> {
  %w = "tfl.pseudo_const"() {value = dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>} : () -> tensor<2x2xf32>
  %c = "tfl.pseudo_const"() {value = dense<[2.0, 3.0]> : tensor<2xf32>} : () -> tensor<2xf32>
  %none = "tfl.no_value"() : () -> none
  %0 = "tfl.fully_connected"(%x, %w, %none) : (tensor<?x2xf32>, tensor<2x2xf32>, none) -> tensor<?x2xf32>
  %1 = "tfl.mul"(%0, %c) : (tensor<?x2xf32>, tensor<2xf32>) -> tensor<?x2xf32>
  %2 = "tfl.sub"(%1, %c) : (tensor<?x2xf32>, tensor<2xf32>) -> tensor<?x2xf32>
  %3 = "tfl.relu"(%2) : (tensor<?x2xf32>) -> tensor<?x2xf32>
  return %3 : tensor<?x2xf32>
}

// -----

// An op is not folded if its constant result would increase the file size.
// CHECK-LABEL: @large_fill
// CHECK: "tfl.fill"
func.func @large_fill() -> tensor<100x100xf32> {
  %shape = "tfl.pseudo_const"() {value = dense<100> : tensor<2xi32>} : () -> tensor<2xi32>
  %one = "tfl.pseudo_const"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %0 = "tfl.fill"(%shape, %one) : (tensor<2xi32>, tensor<f32>) -> tensor<100x100xf32>
  return %0 : tensor<100x100xf32>
}

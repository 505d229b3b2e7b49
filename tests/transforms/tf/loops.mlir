// RUN: tensorkiln opt -p tf-shape-inference -p canonicalize --split-input-file | filecheck

// A dimension that the body changes is dynamic, so its Shape is not folded. Invariant and unused variables are removed.
// CHECK-LABEL: @widened
// CHECK-SAME: -> tensor<?x2xf32>
// CHECK: "tf.WhileRegion"(%arg0) (
// CHECK: "tf.Size"
// CHECK: "tf.ConcatV2"({{.*}}, %arg0,
func.func @widened(%x: tensor<1x2xf32>) -> tensor<*xf32> {
  %axis = "tf.Const"() {value = dense<0> : tensor<i32>} : () -> tensor<i32>
  %max_size = "tf.Const"() {value = dense<9> : tensor<i32>} : () -> tensor<i32>
  %r:3 = "tf.WhileRegion"(%x, %x, %x) ({
  ^bb0(%rows: tensor<*xf32>, %row: tensor<*xf32>, %unused: tensor<*xf32>):
    %size = "tf.Size"(%rows) : (tensor<*xf32>) -> tensor<i32>
    %condition = "tf.Less"(%size, %max_size) : (tensor<i32>, tensor<i32>) -> tensor<i1>
    "tf.Yield"(%condition) : (tensor<i1>) -> ()
  }, {
  ^bb0(%rows: tensor<*xf32>, %row: tensor<*xf32>, %unused: tensor<*xf32>):
    %concatenated = "tf.ConcatV2"(%rows, %row, %axis) : (tensor<*xf32>, tensor<*xf32>, tensor<i32>) -> tensor<*xf32>
    %exp = "tf.Exp"(%unused) : (tensor<*xf32>) -> tensor<*xf32>
    "tf.Yield"(%concatenated, %row, %exp) : (tensor<*xf32>, tensor<*xf32>, tensor<*xf32>) -> ()
  }) : (tensor<1x2xf32>, tensor<1x2xf32>, tensor<1x2xf32>) -> (tensor<*xf32>, tensor<*xf32>, tensor<*xf32>)
  return %r#0 : tensor<*xf32>
}

// -----

// 3, 6 and 9 are at most 9, so the counter ends at 12.
// CHECK-LABEL: @counter
// CHECK-NEXT: dense<12>
// CHECK-NEXT: return
func.func @counter() -> tensor<i32> {
  %three = "tf.Const"() {value = dense<3> : tensor<i32>} : () -> tensor<i32>
  %r = "tf.WhileRegion"(%three) ({
  ^bb0(%i: tensor<i32>):
    %nine = "tf.Const"() {value = dense<9> : tensor<i32>} : () -> tensor<i32>
    %condition = "tf.LessEqual"(%i, %nine) : (tensor<i32>, tensor<i32>) -> tensor<i1>
    "tf.Yield"(%condition) : (tensor<i1>) -> ()
  }, {
  ^bb0(%i: tensor<i32>):
    %next = "tf.AddV2"(%i, %three) : (tensor<i32>, tensor<i32>) -> tensor<i32>
    "tf.Yield"(%next) : (tensor<i32>) -> ()
  }) : (tensor<i32>) -> tensor<i32>
  return %r : tensor<i32>
}

// RUN: tensorkiln opt -p tf-executor-graph-pruning -p tf-executor-to-functional-conversion --split-input-file | filecheck

// A control edge orders ops and keeps them live; an op with no data or control user is erased.
// CHECK-LABEL: @ordered
// CHECK-NEXT: "tf.First"
// CHECK-NEXT: "tf.Second"
// CHECK-NEXT: return
func.func @ordered(%x: tensor<f32>) -> tensor<f32> {
  %y = tf_executor.graph {
    %second, %control = tf_executor.island(%first) wraps "tf.Second"(%x) : (tensor<f32>) -> tensor<f32>
    %first = tf_executor.island wraps "tf.First"() : () -> ()
    %unused = tf_executor.island wraps "tf.Unused"() : () -> ()
    tf_executor.fetch %second : tensor<f32>
  }
  return %y : tensor<f32>
}

// -----

// CHECK-LABEL: @branches
// CHECK-NEXT: "tf.IfRegion"(%arg1)
// CHECK: "tf.Exp"(%arg0)
// CHECK: "tf.Yield"
// CHECK: "tf.Neg"(%arg0)
func.func @branches(%x: tensor<f32>, %p: tensor<i1>) -> tensor<f32> {
  %y = tf_executor.graph {
    %switch:3 = tf_executor.Switch %x, %p : tensor<f32>
    %else:2 = tf_executor.island wraps "tf.Neg"(%switch#0) : (tensor<f32>) -> tensor<f32>
    %then:2 = tf_executor.island wraps "tf.Exp"(%switch#1) : (tensor<f32>) -> tensor<f32>
    %merge:3 = tf_executor.Merge %else#0, %then#0 : tensor<f32>
    tf_executor.fetch %merge#0 : tensor<f32>
  }
  return %y : tensor<f32>
}

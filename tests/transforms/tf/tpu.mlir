// RUN: tensorkiln opt -p tf-tpu-cluster-formation --split-input-file --verify-diagnostics | filecheck
// RUN: tensorkiln opt -p tf-tpu-cluster-formation -p tf-replicate-to-copies --split-input-file --verify-diagnostics | filecheck --check-prefix COPIES

// Users of the cluster's first output are moved after the cluster.
// CHECK-LABEL: @two_replicas
// CHECK:         %1:4 = "tf_device.replicate"(%arg0, %arg1, %arg2) ({
// CHECK-NEXT:    ^bb0(%arg3: tensor<f32>, %arg4: tensor<f32>):
// CHECK-NEXT:      %3 = "tf.Mul"(%arg3, %arg4) :
// CHECK-NEXT:      %4 = "tf.CrossReplicaSum"(%3, %0) :
// CHECK-NEXT:      tf_device.return %3, %4
// CHECK-NEXT:    {n = 2 : i64, operandSegmentSizes = array<i32: 2, 1>}
// CHECK-NEXT:    %2 = "tf.Neg"(%1#1)
// CHECK-NEXT:    return %2, %1#2

// COPIES-LABEL: @two_replicas
// COPIES:         %1 = "tf.Mul"(%arg0, %arg2)
// COPIES-NEXT:    %2 = "tf.Mul"(%arg1, %arg2)
// COPIES-NEXT:    %3 = "tf.AddN"(%1, %2)
// COPIES:         %5 = "tf.Neg"(%2)
// COPIES-NEXT:    return %5, %3
!t = tensor<f32>
func.func @two_replicas(%a: !t, %b: !t, %shared: !t) -> (!t, !t) {
  "tf.TPUReplicateMetadata"() {_tpu_replicate = "c", num_replicas = 2} : () -> ()
  %w = "tf.TPUReplicatedInput"(%shared) {is_packed = true} : (!t) -> !t
  %x = "tf.TPUReplicatedInput"(%a, %b) : (!t, !t) -> !t
  %product = "tf.Mul"(%x, %w) {_tpu_replicate = "c"} : (!t, !t) -> !t
  %products:2 = "tf.TPUReplicatedOutput"(%product) : (!t) -> (!t, !t)
  %outside = "tf.Neg"(%products#1) : (!t) -> !t
  %groups = "tf.Const"() {_tpu_replicate = "c", value = dense<[[0, 1]]> : tensor<1x2xi32>} : () -> tensor<1x2xi32>
  %sum = "tf.CrossReplicaSum"(%product, %groups) {_tpu_replicate = "c"} : (!t, tensor<1x2xi32>) -> !t
  %sums:2 = "tf.TPUReplicatedOutput"(%sum) : (!t) -> (!t, !t)
  return %outside, %sums#0 : !t, !t
}

// -----

!t = tensor<f32>
func.func @too_few_inputs(%a: !t) {
  "tf.TPUReplicateMetadata"() {_replication_info = "c", num_replicas = 2} : () -> ()
  %x = "tf.TPUReplicatedInput"(%a) : (!t) -> !t  // expected-error {{expected 2 operands, not 1}}
  %y = "tf.Neg"(%x) {_replication_info = "c"} : (!t) -> !t
  return
}

// -----

!t = tensor<f32>
func.func @value_escapes(%a: !t) -> !t {
  "tf.TPUReplicateMetadata"() {_replication_info = "c", num_replicas = 2} : () -> ()
  %y = "tf.Neg"(%a) {_replication_info = "c"} : (!t) -> !t
  return %y : !t  // expected-error {{without a TPUReplicatedOutput}}
}

// -----

!t = tensor<f32>
func.func @no_metadata(%a: !t) -> !t {
  %x = "tf.TPUReplicatedInput"(%a, %a) : (!t, !t) -> !t  // expected-error {{belongs to no cluster}}
  return %x : !t
}

// -----

!t = tensor<f32>
func.func @cycle(%a: !t) {
  // expected-error@+1 {{depends on its own outputs}}
  "tf.TPUReplicateMetadata"() {_replication_info = "c", num_replicas = 1} : () -> ()
  %x = "tf.Neg"(%a) {_replication_info = "c"} : (!t) -> !t
  %out = "tf.TPUReplicatedOutput"(%x) : (!t) -> !t
  %y = "tf.Neg"(%out) {_replication_info = "c"} : (!t) -> !t
  return
}

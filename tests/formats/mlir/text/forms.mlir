// RUN: tensorkiln opt --split-input-file | filecheck

// A region's values are numbered before those of its nested regions, and sibling regions reuse numbers.
// CHECK-LABEL: func.func @numbering(%arg0: tensor<i32> {test.flag}) -> (tensor<i32> {test.name = "out"})
// CHECK-NEXT:    %0:2 = "stablehlo.while"(%arg0, %arg0) ({
// CHECK-NEXT:    ^bb0(%arg1: tensor<i32>, %arg2: tensor<i32>):
// CHECK-NEXT:      %2 = stablehlo.compare LT, %arg1, %arg2, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
// CHECK:           %2 = stablehlo.add %arg1, %arg0 : tensor<i32>
// CHECK:         %1 = stablehlo.negate %0#1 : tensor<i32>
func.func public @numbering(%x: tensor<i32> {test.flag} loc("x")) -> (tensor<i32> {test.name = "out"}) {
  %a, %b = mhlo.while(%i = %x, %n = %x) : tensor<i32>, tensor<i32>
  cond {
    %condition = "mhlo.compare"(%i, %n) {comparison_direction = #mhlo<comparison_direction LT>,
      compare_type = #mhlo<comparison_type SIGNED>} : (tensor<i32>, tensor<i32>) -> tensor<i1>
    mhlo.return %condition : tensor<i1>
  } do {
    %next = mhlo.add %i, %x : tensor<i32>
    mhlo.return %next, %n : tensor<i32>, tensor<i32>
  }
  %result = mhlo.negate %b : tensor<i32>
  func.return %result : tensor<i32>
}

// -----

// CHECK-LABEL: @executor
// CHECK-NEXT:  %0 = tf_executor.graph {
// CHECK-NEXT:    %1:2 = tf_executor.island wraps "tf.Neg"(%arg0) : (tensor<f32>) -> tensor<f32>
// CHECK-NEXT:    %2:3 = "tf_executor.Switch"(%1#0, %arg1, %1#1) : {{.*}} -> (tensor<f32>, tensor<f32>, !tf_executor.control)
// CHECK-NEXT:    %3:3 = "tf_executor.Merge"(%2#0, %2#1) {N = 2 : i64} : {{.*}} -> (tensor<f32>, tensor<i32>, !tf_executor.control)
// CHECK-NEXT:    %4:2 = "tf_executor.Enter"(%3#0) {frame_name = "loop", is_constant = true, parallel_iterations = 10 : i64}
// CHECK-NEXT:    tf_executor.fetch %4#0, %4#1
func.func @executor(%x: tensor<f32>, %p: tensor<i1>) -> tensor<f32> {
  %graph = tf_executor.graph {
    %negated, %done = tf_executor.island {
      %0 = "tf.Neg"(%x) : (tensor<f32>) -> tensor<f32>
      tf_executor.yield %0 : tensor<f32>
    }
    %branches:3 = tf_executor.Switch %negated, %p, %done : tensor<f32>
    %merged:3 = tf_executor.Merge %branches#0, %branches#1 : tensor<f32> {N = 2}
    %entered:2 = tf_executor.Enter %merged#0 frame "loop" constant : tensor<f32>
    tf_executor.fetch %entered#0, %entered#1 : tensor<f32>, !tf_executor.control
  }
  return %graph : tensor<f32>
}

// -----

// CHECK-LABEL: @replicate
// CHECK-NEXT:  %0:2 = "tf_device.replicate"(%arg0, %arg1, %arg0) ({
// CHECK-NEXT:  ^bb0(%arg2: tensor<f32>, %arg3: tensor<f32>):
// CHECK-NEXT:    %1 = "tfl.sub"(%arg3, %arg2) {fused_activation_function = "NONE"}
// CHECK:       }) {n = 2 : i32, operandSegmentSizes = array<i32: 2, 1>}
func.func @replicate(%x: tensor<f32>, %y: tensor<f32>) {
  %0:2 = tf_device.replicate(%x as %packed: tensor<f32>, [%x, %y] as %replicated: tensor<f32>) {n = 2 : i32} {
    %1 = tfl.sub %packed, %replicated {fused_activation_function = "NONE"} : tensor<f32>
    tf_device.return %1 : tensor<f32>
  }
  return
}

// -----

// CHECK-LABEL: @blocks
// CHECK-NEXT:    %0 = "arith.cmpi"(%arg0, %arg0) {predicate = 2 : i64} : (i32, i32) -> i1
// CHECK-NEXT:    "cf.cond_br"(%0, %arg0)[^bb2, ^bb1] {operandSegmentSizes = array<i32: 1, 0, 1>}
// CHECK-NEXT:  ^bb1(%1: i32):
// CHECK-NEXT:    return %1 : i32
// CHECK-NEXT:  ^bb2:
// CHECK-NEXT:    %2 = arith.constant 7 : i32
// CHECK-NEXT:    "cf.br"(%2)[^bb1]
func.func @blocks(%x: i32) -> i32 {
  %less = arith.cmpi slt, %x, %x : i32
  cf.cond_br %less, ^seven, ^end(%x : i32)
^end(%result: i32):
  return %result : i32
^seven:
  %seven = arith.constant 7 : i32
  cf.br ^end(%seven : i32)
}

// -----

!narrow = !quant.uniform<i8<-127:127>:f32:0, {0.5, 0.25:-3}>
#sizes = [1, 2]

// CHECK: "test.aliases"() {inner = #test.holder<[1, 2], "a > b">, sizes = [1, 2], weights = dense<[1, 258]> : tensor<2xi16>}
// CHECK-SAME: -> tensor<2x!quant.uniform<i8<-127:127>:f32:0, {5.0e-01,2.5e-01:-3}>>
%0 = "test.aliases"() <{sizes = #sizes}> {
  inner = #test.holder<#sizes,  // not part of the attribute
                       "a > b">,
  weights = dense_resource<blob> : tensor<2xi16>
} : () -> tensor<2 x !narrow>

{-# dialect_resources: { builtin: { blob: "0x0200000001000201" } } #-}

// RUN: tensorkiln opt -p tac-target-annotation | filecheck --check-prefix ANNOTATED
// RUN: tensorkiln opt -p tac-target-annotation -p tac-raise-target-subgraphs | filecheck --check-prefix RAISED
// RUN: tensorkiln opt -p tac-target-annotation -p tac-raise-target-subgraphs -p tac-fold-constants-to-subgraph -p tac-get-alternative-subgraph -p tac-compute-cost -p tac-pick-subgraphs | filecheck --check-prefix PICKED

// ANNOTATED: stablehlo.dot_general {{.*}} {tac.device = "XLA"}
// ANNOTATED: "tk.check"({{.*}}tac.device = "CPU", tac.reason = "errors are raised on the host"}

// The check does not split the surrounding ops, because none of them depends on it.
// RAISED:      %1:2 = call @func_0_XLA(%arg0, %0, %arg1) {tac.device = "XLA", tac.interface_name = "func_0"}
// RAISED-NEXT: %2 = call @func_1_CPU(%1#0)
// RAISED-NEXT: %3 = call @func_2_XLA(%2, %arg1)
// RAISED:      func.func private @func_0_XLA
// RAISED-NEXT:   stablehlo.dot_general
// RAISED-NEXT:   stablehlo.compare
// RAISED-NEXT:   stablehlo.tanh

// The speedup of the matrix product exceeds its transfer cost; that of the last addition does not.
// PICKED:      call @func_0_XLA(%arg0, %arg1)
// PICKED-NEXT: call @func_1_CPU
// PICKED-NEXT: call @func_2_CPU
// PICKED:      func.func private @func_0_XLA({{.*}}tac.cost =
// PICKED-NEXT:   stablehlo.constant
// PICKED-NEXT:   stablehlo.dot_general {{.*}} precision = [HIGHEST, HIGHEST]
// PICKED-NOT:  @func_0_CPU
// PICKED-NOT:  @func_2_XLA
!matrix = tensor<512x512xf32>
"tk.state"() {name = "s", initial = dense<0.0> : tensor<f32>} : () -> ()
func.func @main(%x: !matrix, %y: tensor<f32>) -> (!matrix, tensor<f32>) {
  %w = stablehlo.constant dense<0.5> : !matrix
  %product = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!matrix, !matrix) -> !matrix
  %valid = stablehlo.compare EQ, %y, %y : (tensor<f32>, tensor<f32>) -> tensor<i1>
  "tk.check"(%valid) {message = "y is NaN"} : (tensor<i1>) -> ()
  %activated = stablehlo.tanh %product : !matrix
  %state = "tk.read_state"() {name = "s"} : () -> tensor<f32>
  %sum = stablehlo.add %state, %y : tensor<f32>
  return %activated, %sum : !matrix, tensor<f32>
}

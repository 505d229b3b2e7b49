// RUN: tensorkiln opt -p tk-promote-state | filecheck

// CHECK:      %[[OLD:.*]] = "tk.read_state"
// CHECK-NEXT: %[[NEW:.*]] = "stablehlo.if"
// CHECK-NEXT:   stablehlo.return %arg1
// CHECK:        stablehlo.return %[[OLD]]
// CHECK:      "tk.write_state"(%[[NEW]])
// CHECK-NEXT: return %[[NEW]]
"tk.state"() {name = "s", initial = dense<0.0> : tensor<2xf32>} : () -> ()
func.func @main(%p: tensor<i1>, %x: tensor<2xf32>) -> tensor<2xf32> {
  "stablehlo.if"(%p) ({
    "tk.write_state"(%x) {name = "s"} : (tensor<2xf32>) -> ()
    stablehlo.return
  }, {
    stablehlo.return
  }) : (tensor<i1>) -> ()
  %y = "tk.read_state"() {name = "s"} : () -> tensor<2xf32>
  return %y : tensor<2xf32>
}

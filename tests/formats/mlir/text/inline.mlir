// RUN: tensorkiln opt -p inline -p tfl-optimize --split-input-file --verify-diagnostics | filecheck

// CHECK:      func.func private @unused(
// CHECK:      @main
// CHECK-NEXT:   return %arg0
func.func private @unused(tensor<f32>)
func.func private @identity(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }
func.func @main(%x: tensor<f32>) -> tensor<f32> {
  %y = call @identity(%x) : (tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}

// -----

func.func private @external()
func.func @main() {
  call @external() : () -> ()  // expected-error {{there is no function @external with a body}}
  return
}

// -----

func.func @main() {  // expected-error {{a region of several blocks is not supported}}
  cf.br ^next
^next:
  return
}

// -----

func.func @main(%x: tensor<f32>) {  // expected-error {{must end with a return}}
  %y = stablehlo.abs %x : tensor<f32>
}

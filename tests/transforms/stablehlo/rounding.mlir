// RUN: tensorkiln opt -p tk-mark-rounded-products | filecheck

// CHECK:      stablehlo.multiply %arg0, %arg0 {tk.rounds = true}
// CHECK:      stablehlo.multiply %arg1, %arg1 :
func.func @main(%x: tensor<4xf32>, %y: tensor<4xf32>) -> (tensor<4xi32>, tensor<4xf32>) {
  %p = stablehlo.multiply %x, %x : tensor<4xf32>
  %s = stablehlo.add %p, %y : tensor<4xf32>
  %i = stablehlo.convert %s : (tensor<4xf32>) -> tensor<4xi32>
  %q = stablehlo.multiply %y, %y : tensor<4xf32>
  return %i, %q : tensor<4xi32>, tensor<4xf32>
}

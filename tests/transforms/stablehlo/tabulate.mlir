// RUN: tensorkiln opt -p tk-tabulate | filecheck

// CHECK:      func.func
// CHECK-NEXT:   "tk.lookup"(%arg0)
// CHECK-NEXT:   return
func.func @main(%x: tensor<4xi8>) -> tensor<4xi8> {
  %three = stablehlo.constant dense<3> : tensor<4xi32>
  %wide = stablehlo.convert %x : (tensor<4xi8>) -> tensor<4xi32>
  %quotient = stablehlo.divide %wide, %three : tensor<4xi32>
  %y = stablehlo.convert %quotient : (tensor<4xi32>) -> tensor<4xi8>
  return %y : tensor<4xi8>
}

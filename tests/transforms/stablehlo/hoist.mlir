// RUN: tensorkiln opt -p stablehlo-order-axes -p stablehlo-simplify -p stablehlo-hoist-projections | filecheck

// CHECK:     stablehlo.dot_general {{.*}} -> tensor<1x5x2xf32>
// CHECK:     stablehlo.while
// CHECK-NOT: stablehlo.dot_general
func.func @main(%xs: tensor<5x3xf32>, %initial: tensor<1x2xf32>) -> tensor<1x2xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %five = stablehlo.constant dense<5> : tensor<i32>
  %w = stablehlo.constant dense<[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]> : tensor<3x2xf32>
  %r:3 = stablehlo.while(%i = %zero, %h = %initial, %inputs = %xs) : tensor<i32>, tensor<1x2xf32>, tensor<5x3xf32>
  cond {
    %condition = stablehlo.compare LT, %i, %five : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %condition : tensor<i1>
  } do {
    %x = stablehlo.dynamic_slice %inputs, %i, %zero, sizes = [1, 3] : (tensor<5x3xf32>, tensor<i32>, tensor<i32>) -> tensor<1x3xf32>
    %p = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<1x3xf32>, tensor<3x2xf32>) -> tensor<1x2xf32>
    %new = stablehlo.multiply %p, %h : tensor<1x2xf32>
    %next = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %next, %new, %inputs : tensor<i32>, tensor<1x2xf32>, tensor<5x3xf32>
  }
  return %r#1 : tensor<1x2xf32>
}

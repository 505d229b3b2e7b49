// RUN: tensorkiln opt --split-input-file --verify-diagnostics

func.func @undefined() -> tensor<f32> {
  return %x : tensor<f32>  // expected-error {{%x is not defined}}
}

// -----

func.func @redefinition(%x: tensor<f32>) {
  // expected-error@+1 {{%x is defined twice}}
  %x = stablehlo.abs %x : tensor<f32>
  return
}

// -----

func.func @other_type(%x: tensor<f32>) {
  // expected-error@below {{a value of type tensor<f32> is used as tensor<i32>}}
  // A comment in between is skipped.
  "test.use"(%x) : (tensor<i32>) -> ()
  return
}

// -----

func.func @use_before_definition() {
  "test.use"(%x) : (i32) -> ()
  // expected-error@above {{used where it is not defined}}
  %x = "test.make"() : () -> i32
  return
}

// -----

func.func @wrong_result(%x: tensor<2x3xf32>) {
  // expected-error@+1 {{expected the result types [tensor<3x2xf32>]}}
  %0 = stablehlo.transpose %x, dims = [1, 0] : (tensor<2x3xf32>) -> tensor<2x3xf32> loc("named")
  return
}

// -----

func.func @wrong_kind(%x: tensor<2xf32>) {
  // expected-error@+1 {{permutation must be a list of integers}}
  %0 = "stablehlo.transpose"(%x) {permutation = "0"} : (tensor<2xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @wrong_return(%x: i32) -> i64 {
  return %x : i32  // expected-error {{the function's results are [i64]}}
}

// -----

// expected-error@+1 {{do not have the shape [2, 2]}}
"test.ragged"() {value = dense<[[1], [2, 3, 4]]> : tensor<2x2xi32>} : () -> ()

// -----

// expected-error@+1 {{outside the range of i8}}
"test.wide"() {value = dense<256> : tensor<i8>} : () -> ()

// -----

// expected-error@+1 {{expected 3 elements, not 2}}
"test.short"() {value = dense<"0x0102"> : tensor<3xi8>} : () -> ()

// -----

// expected-error@+1 {{the custom format of other.op is not known}}
other.op 1, 2

// -----

func.func @undefined_block() {
  cf.br ^missing  } // expected-error {{^missing is not defined}}

// -----

func.func private @f()
func.func private @f()  // expected-error {{@f is defined twice}}

"""Small models as MLIR text, and the path of the example model."""

from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
DIGITS_MODEL = EXAMPLES / "digits.tflite"

SUBTRACT = b"""
func.func @main(%a: tensor<?x3xf32>, %b: tensor<3xi32>) -> (tensor<?x3xf32>, tensor<3xi32>)
    attributes {tk.inputs = ["a", "b:0"], tk.outputs = ["difference", "b"]} {
  %f = "tfl.cast"(%b) : (tensor<3xi32>) -> tensor<3xf32>
  %d = "tfl.sub"(%a, %f) {fused_activation_function = "NONE"} : (tensor<?x3xf32>, tensor<3xf32>) -> tensor<?x3xf32>
  return %d, %b : tensor<?x3xf32>, tensor<3xi32>
}"""

# `main` adds its input's sum to a total, which `peek` reads.
ACCUMULATE = b"""
"tk.state"() {name = "total", initial = dense<10> : tensor<i32>} : () -> ()
func.func @main(%x: tensor<?xi32>) -> tensor<i32> attributes {tk.inputs = ["x"], tk.outputs = ["total"]} {
  %axis = "tfl.pseudo_const"() {value = dense<0> : tensor<1xi32>} : () -> tensor<1xi32>
  %sum = "tfl.sum"(%x, %axis) {keep_dims = false} : (tensor<?xi32>, tensor<1xi32>) -> tensor<i32>
  %old = "tk.read_state"() {name = "total"} : () -> tensor<i32>
  %new = stablehlo.add %old, %sum : tensor<i32>
  "tk.write_state"(%new) {name = "total"} : (tensor<i32>) -> ()
  return %new : tensor<i32>
}
func.func @peek() -> tensor<i32> attributes {tk.outputs = ["total"]} {
  %total = "tk.read_state"() {name = "total"} : () -> tensor<i32>
  return %total : tensor<i32>
}"""

# Increments a counter by 2 until it equals the input, so an odd input never terminates.
COUNT = b"""
func.func @main(%limit: tensor<i64>) -> tensor<i64> {
  %zero = stablehlo.constant dense<0> : tensor<i64>
  %two = stablehlo.constant dense<2> : tensor<i64>
  %0 = stablehlo.while(%i = %zero) : tensor<i64> cond {
    %condition = stablehlo.compare NE, %i, %limit : (tensor<i64>, tensor<i64>) -> tensor<i1>
    stablehlo.return %condition : tensor<i1>
  } do {
    %next = stablehlo.add %i, %two : tensor<i64>
    stablehlo.return %next : tensor<i64>
  }
  return %0 : tensor<i64>
}"""

CHECKED = b"""
func.func @main(%ok: tensor<i1>) -> tensor<i1> {
  "tk.check"(%ok) {message = "it is not */ \\"ok\\""} : (tensor<i1>) -> ()
  return %ok : tensor<i1>
}"""


def create_dense_model(weights):
    """Returns a model of `x @ weights.T` with a dynamic batch dimension. A large batch runs in parallel."""
    rows, columns = weights.shape
    kernel, x, y = f"tensor<{rows}x{columns}xf32>", f"tensor<?x{columns}xf32>", f"tensor<?x{rows}xf32>"
    return f"""
    func.func @main(%x: {x}) -> {y} attributes {{tk.inputs = ["x"], tk.outputs = ["y"]}} {{
      %w = "tfl.pseudo_const"() {{value = dense<"0x{weights.tobytes().hex()}"> : {kernel}}} : () -> {kernel}
      %none = "tfl.no_value"() {{value}} : () -> none
      %y = "tfl.fully_connected"(%x, %w, %none)
          {{fused_activation_function = "NONE", keep_num_dims = false, weights_format = "DEFAULT"}}
          : ({x}, {kernel}, none) -> {y}
      return %y : {y}
    }}""".encode()


WHERE = b"""
func.func @main(%mask: tensor<?xi1>) -> tensor<?x1xi64> {
  %0 = "tfl.where"(%mask) : (tensor<?xi1>) -> tensor<?x1xi64>
  return %0 : tensor<?x1xi64>
}"""

FILL = b"""
func.func @main(%extents: tensor<2xi32>, %value: tensor<f32>) -> tensor<?x?xf32> {
  %0 = "tfl.fill"(%extents, %value) : (tensor<2xi32>, tensor<f32>) -> tensor<?x?xf32>
  return %0 : tensor<?x?xf32>
}"""

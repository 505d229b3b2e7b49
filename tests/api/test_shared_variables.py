"""The signatures of a `tf` module share its variables, although each is compiled alone."""

import pytest

import tensorkiln

MODULE = """
!handle = tensor<!tf_type.resource<tensor<f32>>>
"tk.state"() {name = "total", initial = dense<1.0> : tensor<f32>} : () -> ()
func.func @read(%x: tensor<f32>) -> tensor<f32> {
  %handle = "tf.VarHandleOp"() {shared_name = "total"} : () -> !handle
  %total = "tf.ReadVariableOp"(%handle) : (!handle) -> tensor<f32>
  %sum = "tf.AddV2"(%total, %x) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  return %sum : tensor<f32>
}
func.func @write(%x: tensor<f32>) -> tensor<f32> {
  %handle = "tf.VarHandleOp"() {shared_name = "total"} : () -> !handle
  WRITE : (!handle, tensor<f32>) -> ()
  return %x : tensor<f32>
}
func.func private @assign(%handle: !handle, %x: tensor<f32>) {
  "tf.AssignVariableOp"(%handle, %x) : (!handle, tensor<f32>) -> ()
  return
}
"""


@pytest.mark.parametrize("write", ['"tf.AssignVariableOp"(%handle, %x)', "func.call @assign(%handle, %x)"])
def test_a_signature_reads_what_another_one_wrote(tmp_path, write):
    (path := tmp_path / "model.mlir").write_text(MODULE.replace("WRITE", write))
    read = tensorkiln.load(path, signature="read")
    assert read(0.5)["output_0"] == 1.5
    read.with_signature("write")(7.0)
    assert read(0.5)["output_0"] == 7.5

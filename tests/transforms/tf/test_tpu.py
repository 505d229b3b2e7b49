import numpy as np

import tensorkiln

GRAPH = b"""
!t = tensor<2xf32>
func.func @main(%a: !t, %b: !t) -> (!t, !t) {
  %out:2 = tf_executor.graph {
    %control = tf_executor.island wraps "tf.TPUReplicateMetadata"() {_tpu_replicate = "c", num_replicas = 2} : () -> ()
    %status:2 = tf_executor.island(%control) wraps "tf.TPUCompilationResult"() : () -> tensor<!tf_type.string>
    %x:2 = tf_executor.island wraps "tf.TPUReplicatedInput"(%a, %b) : (!t, !t) -> !t
    %identity:2 = tf_executor.island(%control) wraps "tf.Identity"(%x#0) {_tpu_replicate = "c"} : (!t) -> !t
    %groups:2 = tf_executor.island wraps "tf.Const"() {_tpu_replicate = "c", value = dense<[[0, 1]]> : tensor<1x2xi32>}
      : () -> tensor<1x2xi32>
    %sum:2 = tf_executor.island wraps "tf.CrossReplicaSum"(%identity#0, %groups#0) {_tpu_replicate = "c"}
      : (!t, tensor<1x2xi32>) -> !t
    %fraction:2 = tf_executor.island wraps "tf.RealDiv"(%identity#0, %sum#0) {_tpu_replicate = "c"} : (!t, !t) -> !t
    %fractions:3 = tf_executor.island wraps "tf.TPUReplicatedOutput"(%fraction#0) : (!t) -> (!t, !t)
    tf_executor.fetch %fractions#0, %fractions#1, %status#1 : !t, !t, !tf_executor.control
  }
  return %out#0, %out#1 : !t, !t
}"""


def test_a_graph_for_two_tpu_replicas_runs_on_the_cpu():
    fractions = tensorkiln.load(GRAPH)(np.float32([1, 2]), np.float32([3, 2]))
    assert [fraction.tolist() for fraction in fractions.values()] == [[0.25, 0.5], [0.75, 0.5]]


def test_a_graph_def_for_two_tpu_replicas_runs_on_the_cpu(tmp_path):
    def format_node(name, op, *inputs, **attributes):
        fields = [f'input: "{input_name}"' for input_name in inputs]
        fields += [f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attributes.items()]
        return f'node {{ name: "{name}" op: "{op}" {" ".join(fields)} }}\n'

    float_type, replicate_attribute = "type: DT_FLOAT", {"_tpu_replicate": 's: "c"'}
    (tmp_path / "graph.pbtxt").write_text(
        format_node("a", "Placeholder", dtype=float_type)
        + format_node("b", "Placeholder", dtype=float_type)
        + format_node("metadata", "TPUReplicateMetadata", num_replicas="i: 2", **replicate_attribute)
        + format_node("x", "TPUReplicatedInput", "a", "b", N="i: 2", T=float_type)
        + format_node("y", "Square", "x", "^metadata", T=float_type, **replicate_attribute)
        + format_node("out", "TPUReplicatedOutput", "y", num_replicas="i: 2", T=float_type)
    )
    model = tensorkiln.load(tmp_path / "graph.pbtxt", inputs=["a", "b"], outputs=["out:0", "out:1"])
    assert [y.tolist() for y in model(np.float32([2]), np.float32([3])).values()] == [[4], [9]]

"""A corrupt graph is either read and lowered, or rejected with a `tensorkiln.Error`."""

import random

import pytest
from support.graphs import F32, I32, Graph, set_attribute

from tensorkiln.compiler.lowering import lower_module
from tensorkiln.errors import Error
from tensorkiln.formats.tensorflow import read_model


def build_sample_graph():
    g = Graph()
    x, count, unknown = g.input("x", [3, 2]), g.const(3, I32), g.const(-1, I32)
    array = g.TensorArrayV3(count, dtype=F32)
    twice = g.add_function("twice", [F32], [F32], lambda f, y: [f.AddV2(y, y) + ":z:0"])

    def build_body(i, flow, x, array, count):
        row = g.PartitionedCall(g.GatherV2(x, i, g.const(0, I32, f"^{i}")), f=twice, Tout=[F32])
        switch = g.Switch(row, g.Less(i, count))
        item = g.Merge(g.Neg(switch), f"{switch}:1")
        return g.AddV2(i, g.const(1, I32, f"^{i}")), g.TensorArrayWriteV3(array, i, item, flow)

    initial = [(g.const(0, I32), I32), (f"{array}:1", F32)]
    _, flow = g.add_loop(
        "rows", initial, [x, array, count], lambda i, *loop_values: g.Less(i, loop_values[-1]), build_body
    )
    rows = g.TensorArrayGatherV3(array, g.const([2, 0], I32), flow, dtype=F32)
    items = g.TensorListPushBack(g.TensorListFromTensor(rows, unknown), g.const([1, 2]))
    y = g.MatMul(g.TensorListStack(items, unknown, element_dtype=F32), g.const([[1, 2], [3, 4]]))
    g.Mul(g.BiasAdd(y, g.const([1, 2])), g.const([3, 4]))
    return g


def mutate_bytes(rng):
    content = bytearray(build_sample_graph().to_bytes())
    for _ in range(rng.choice((1, 2, 4))):
        content[rng.randrange(len(content))] = rng.choice((0, 1, 2, 3, 127, 255, rng.randrange(256)))
    return bytes(content)


def mutate_nodes(rng):
    g = build_sample_graph()
    node, other = rng.choice(g.nodes), rng.choice(g.nodes)
    mutation_kind = rng.randrange(5)
    if mutation_kind == 0:
        node.op = other.op
    elif mutation_kind == 1 and node.attr:
        set_attribute(node.attr[rng.choice(sorted(node.attr))], rng.choice((-1, 2**40, "text", 0.5, I32, [F32, F32])))
    elif mutation_kind == 2 and node.input:
        del node.input[rng.randrange(len(node.input))]
    elif node.input:
        node.input[rng.randrange(len(node.input))] = rng.choice(("{}", "{}", "{}:1", "^{}")).format(other.name)
    return g.to_bytes()


def test_the_sample_graph_lowers():
    module = read_model(build_sample_graph().to_bytes())
    lower_module(module)
    assert not any(op.dialect.startswith("tf") for op in module.walk())


@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_nodes])
def test_corrupt_graphs(mutate):
    outcomes = set()
    for seed in range(200):
        try:
            outcomes.add(lower_module(read_model(mutate(random.Random(seed)))))
        except Error as error:
            outcomes.add(str(error))
    assert len(outcomes) > 10  # the mutations reach more than the first validation check

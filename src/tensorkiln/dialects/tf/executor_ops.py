"""TensorFlow's dataflow graphs.

In a `graph`, only edges order the ops. Each op's last result is a control token, and its trailing operands may be
the tokens of ops that must run first. An op with a dead operand does not run and has dead results: `Switch`
produces dead values, and `Merge` selects the live one.
"""

from tensorkiln.ir import REQUIRED, Operation, Trait, Value, make_declarer
from tensorkiln.ir.types import Opaque

CONTROL, TOKEN = Opaque("!tf_executor.control"), Opaque("!tf_executor.token")
SOURCE, SINK = "tf_executor.NextIteration.Source", "tf_executor.NextIteration.Sink"

op = make_declarer("tf_executor")
op("graph", "", None, Trait.GRAPH, regions=1)
op("fetch", "values*", None, Trait.TERMINATOR)
op("island", "controls*", regions=1)  # ordinary ops, which run in order
op("yield", "values*", None, Trait.TERMINATOR)
op("Switch", "data predicate controls*")  # the results are for false, then for true
op("_SwitchN", "data index controls*")  # an out-of-range index selects the last result
op("Merge", "inputs*")  # returns the live input and its index
op("ControlTrigger", "controls*")  # runs even after dead ops

# A loop is a frame. Each of its variables is a Merge of an Enter and a NextIteration, and a Switch on the LoopCond.
op("Enter", "data controls*", frame_name=REQUIRED, is_constant=False, parallel_iterations=10)
op("Exit LoopCond", "data controls*")
op("NextIteration.Source")  # the back edge is split into a source and a sink, linked by a token
op("NextIteration.Sink", "token data controls*", None, Trait.EFFECT)


def get_data_operands(node: Operation) -> list[Value]:
    return [operand for operand in node.operands if operand.type not in (CONTROL, TOKEN)]

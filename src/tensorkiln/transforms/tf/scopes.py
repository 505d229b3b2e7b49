"""Recovers the loops and branches that enclose each node of a graph, in which they are implicit.

A node is in the innermost scope of any of its operands. `Enter` and `Switch` open a scope, and `Exit` and `Merge`
close one.
"""

import graphlib
import heapq
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tensorkiln.dialects.tf.executor_ops import SINK, SOURCE, get_data_operands
from tensorkiln.ir import Block, Operation, Value
from tensorkiln.ir.limits import MAX_NESTING_DEPTH

ISLAND, MERGE, ENTER, EXIT, LOOP_CONDITION = (
    f"tf_executor.{n}" for n in ("island", "Merge", "Enter", "Exit", "LoopCond")
)
SWITCHES = ("tf_executor.Switch", "tf_executor._SwitchN")
_COPIES = ("tf.Identity", "tf.PlaceholderWithDefault")


class Branch(NamedTuple):
    selector: Value
    taken: int
    branch_count: int
    is_case: bool


Scope = tuple[Branch | str, ...]  # a string names the frame of a loop


def sort_topologically(dependencies: Mapping[Operation, Iterable[Operation]]) -> list[Operation]:
    """Returns each op after its `dependencies`, and otherwise in the order of the mapping."""
    ops = list(dependencies)
    rank = {op: index for index, op in enumerate(ops)}
    sorter = graphlib.TopologicalSorter({rank[op]: [rank[other] for other in dependencies[op]] for op in ops})
    try:
        sorter.prepare()
    except graphlib.CycleError as cycle:
        raise ops[cycle.args[1][0]].make_error("it depends on itself") from None
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(index := heapq.heappop(ready))
        order.append(ops[index])
    return order


def get_inputs(node: Operation) -> list[Value]:
    """Returns the values of the graph that `node` uses, including the uses inside an island."""
    return [value for op in node.walk() for value in op.operands if value.op and value.op.block is node.block]


def get_producers(node: Operation) -> list[Operation]:
    return [value.op for value in get_inputs(node) if value.op]


def is_loop_variable(node: Operation) -> bool:
    return node.name == MERGE and any(value.get_defining_op(SOURCE) for value in node.operands)


def is_loop_switch(node: Operation) -> bool:
    return node.name in SWITCHES and node.operands[1].get_defining_op(LOOP_CONDITION) is not None


def _skip_copies(value: Value) -> Value:
    """Returns the source of `value`, skipping identity ops within one scope."""
    while op := value.get_defining_op(ISLAND, *_COPIES):
        if op.name == ISLAND:
            if value is op.results[-1]:
                break
            value = op.body.terminator.operands[op.results.index(value)]
        else:
            value = op.operands[0]
    return value


def _get_constant_choice(switch: Operation) -> int | None:
    selector = _skip_copies(switch.operands[1])
    while outer := selector.get_defining_op(ENTER, *SWITCHES):
        selector = _skip_copies(outer.operands[0])
    if (array := selector.constant) is None or array.size != 1 or array.dtype.kind not in "bi":
        return None
    branch_count = len(switch.results) - 1
    return int(array.item()) if 0 <= array.item() < branch_count else branch_count - 1


class Scopes:
    """`nodes` maps each node to the scope that it runs in, in topological order. Dead nodes are omitted."""

    def __init__(self, graph: Block) -> None:
        self.nodes: dict[Operation, Scope] = {}
        self.values: dict[Value, Scope] = {}
        for node in sort_topologically({node: get_producers(node) for node in graph if node is not graph.last}):
            if node.name == MERGE:
                self._assign_merge_scope(node)
            elif node.name != SOURCE:
                self._assign_scope(node)

    def get_live_inputs(self, merge: Operation) -> list[Value]:
        return [x for x in get_data_operands(merge) if x in self.values or not x.op or x.op.block is not merge.block]

    def _assign_scope(self, node: Operation) -> None:
        inputs = [value for value in get_inputs(node) if not value.get_defining_op(SOURCE)]
        if node.name == "tf_executor.ControlTrigger":  # it runs regardless of which branch is taken
            scope = min((self.values[value] for value in inputs if value in self.values), key=len, default=())
            while scope and isinstance(scope[-1], Branch):
                scope = scope[:-1]
            self.nodes[node] = self.values[node.result] = scope
            return
        if any(value not in self.values for value in inputs):
            return
        scope = max((self.values[value] for value in inputs), key=len, default=())
        if any(scope[: len(self.values[value])] != self.values[value] for value in inputs):
            raise node.make_unsupported_error("a node with inputs from unrelated loops or branches")
        if len(scope) > MAX_NESTING_DEPTH:
            raise node.make_unsupported_error(f"control flow that nests over {MAX_NESTING_DEPTH} deep")
        if node.name in (EXIT, SINK, LOOP_CONDITION) and not (scope and isinstance(scope[-1], str)):
            raise node.make_error("it is not directly in a loop")
        if node.name == ENTER:
            scope = (*scope, str(node["frame_name"]))
        self.nodes[node] = scope
        self.values.update(dict.fromkeys(node.results, scope[:-1] if node.name == EXIT else scope))
        if node.name in SWITCHES and not is_loop_switch(node):
            constant_choice, selector = _get_constant_choice(node), _skip_copies(node.operands[1])
            for choice, result in enumerate(node.results[:-1]):
                if constant_choice is None:
                    branch = Branch(selector, choice, len(node.results) - 1, node.name != SWITCHES[0])
                    self.values[result] = (*scope, branch)
                elif choice != constant_choice:
                    del self.values[result]

    def _assign_merge_scope(self, merge: Operation) -> None:
        """A Merge that joins branches runs in the first branch, and its results are in the enclosing scope."""
        scopes = [self.values.get(value, ()) for value in self.get_live_inputs(merge)]
        if not scopes:
            return
        scope = self.nodes[merge] = scopes[0]
        if len(scopes) > 1:
            last = scope[-1] if scope else None
            expected = isinstance(last, Branch) and {
                (*scope[:-1], last._replace(taken=n)) for n in range(last.branch_count)
            }
            if set(scopes) != expected or len(set(scopes)) != len(scopes):
                raise merge.make_unsupported_error("a Merge whose inputs are not one per branch of a Switch")
            scope = scope[:-1]
        self.values.update(dict.fromkeys(merge.results, scope))

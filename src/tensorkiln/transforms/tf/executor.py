"""Converts dataflow graphs to sequential ops, with loops and branches as regions."""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tensorkiln.dialects.tf.executor_ops import CONTROL, SINK, SOURCE, get_data_operands
from tensorkiln.ir import Operation, Value, build_region, create_op, insert_before, insert_op
from tensorkiln.ir.types import Tensor
from tensorkiln.transforms.tf.building import constant
from tensorkiln.transforms.tf.regions import CASE, IF, LOOP, YIELD
from tensorkiln.transforms.tf.scopes import (
    ENTER,
    EXIT,
    ISLAND,
    LOOP_CONDITION,
    MERGE,
    SWITCHES,
    Branch,
    Scopes,
    get_producers,
    is_loop_switch,
    is_loop_variable,
    sort_topologically,
)

_TERMINATORS = {"tf_executor.graph": "tf_executor.fetch", ISLAND: "tf_executor.yield"}
Mapping = dict[Value, Value]  # from graph values to their replacements in the current region


def _collect_graphs(module: Operation) -> list[Operation]:
    """Returns the graphs, innermost first. Adds the operand-less terminators that MLIR text may omit."""
    graphs = []
    for op in module.walk():
        if (terminator_name := _TERMINATORS.get(op.name)) is None:
            continue
        if len(op.regions[0].blocks) != 1:
            raise op.make_error(f"its region must have one block, got {len(op.regions[0].blocks)}")
        if op.body.last is None or op.body.last.name != terminator_name:
            op.body.insert(Operation(terminator_name))
        if len(get_data_operands(op.body.terminator)) != sum(result.type != CONTROL for result in op.results):
            raise op.make_error("it must have a result for each data operand of its terminator")
        if op.name != ISLAND:
            graphs.append(op)
    return graphs[::-1]


def _find_reachable(
    roots: Iterable[Operation], get_dependencies: Callable[[Operation], Iterable[Operation]]
) -> set[Operation]:
    reached, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in reached:
            reached.add(node)
            pending += get_dependencies(node)
    return reached


def _get_sinks(node: Operation) -> list[Operation]:
    return [user for user in node.results[1].users if user.name == SINK] if node.name == SOURCE else []


def prune_graphs(module: Operation) -> None:
    for graph in _collect_graphs(module):
        needed = _find_reachable([graph.body.terminator], lambda node: get_producers(node) + _get_sinks(node))
        for node in graph.body:
            if node not in needed:
                node.erase()


def convert_to_functional(module: Operation) -> None:
    for graph in _collect_graphs(module):
        scopes, mapping = Scopes(graph.body), Mapping()
        fetched = get_data_operands(graph.body.terminator)
        if any(value.op and value.op.block is graph.body and scopes.values.get(value) != () for value in fetched):
            raise graph.make_unsupported_error("an output from inside a loop or a branch")
        with insert_before(graph):
            _Structurer(scopes).emit_nodes(list(scopes.nodes), 0, mapping)
        graph.replace([mapping.get(value, value) for value in fetched])


class _Structurer:
    def __init__(self, scopes: Scopes) -> None:
        self.scopes = scopes

    def emit_nodes(self, nodes: Sequence[Operation], depth: int, mapping: Mapping) -> None:
        """Emits `nodes`, whose scopes share a prefix of length `depth`. Deeper scopes are emitted as regions."""
        representatives = self._find_representatives(nodes, depth)
        members: dict[Operation, list[Operation]] = {}
        for node in nodes:
            members.setdefault(representatives[node], []).append(node)
        dependencies = {
            representative: {
                representatives.get(other, representative) for node in group for other in get_producers(node)
            }
            - {representative}
            for representative, group in members.items()
        }
        for representative in sort_topologically(dependencies):
            inner = self.scopes.nodes[representative][depth:]
            if not inner:
                self._emit_node(representative, mapping)
            elif isinstance(inner[0], Branch):
                self._emit_branches(members[representative], inner[0], depth, mapping)
            else:
                self._emit_loop(members[representative], depth, mapping)

    def _find_representatives(self, nodes: Sequence[Operation], depth: int) -> dict[Operation, Operation]:
        """Maps each node to a representative of its loop or branch. Branches on one predicate may be separate."""
        parents = {node: node for node in nodes}

        def find_root(node: Operation) -> Operation:
            while parents[node] is not node:
                parents[node] = parents[parents[node]]
                node = parents[node]
            return node

        frames: dict[str, Operation] = {}
        for node in nodes:
            inner = self.scopes.nodes[node][depth:]
            if inner and isinstance(inner[0], str):
                parents[node] = frames.setdefault(inner[0], node)
            elif inner:
                inputs = (
                    get_data_operands(node) if node.name == MERGE else [x for op in node.walk() for x in op.operands]
                )
                for value in inputs:
                    scope = self.scopes.values.get(value, ())
                    if value.op in parents and len(scope) > depth and len(self.scopes.nodes[value.op]) > depth:
                        parents[find_root(value.op)] = find_root(node)
        return {node: find_root(node) for node in nodes}

    def _emit_node(self, node: Operation, mapping: Mapping) -> None:
        if node.name == ISLAND:
            *ops, terminator = node.body
            for op in ops:
                insert_op(op.clone(mapping))
            results = [mapping.get(value, value) for value in terminator.operands]
        elif node.name == MERGE:
            results = self._build_merge_results(node, self.scopes.get_live_inputs(node)[0], mapping)
        else:  # within its scope, a control flow node forwards its data operand
            results = [mapping.get(value, value) for value in get_data_operands(node)[:1]] * len(node.results)
        mapping.update((old, new) for old, new in zip(node.results, results, strict=False) if old.type != CONTROL)

    def _build_merge_results(self, merge: Operation, live: Value, mapping: Mapping) -> list[Value]:
        return [mapping.get(live, live), constant(merge.operands.index(live), np.int32)]

    def _emit_branches(self, nodes: list[Operation], branch: Branch, depth: int, mapping: Mapping) -> None:
        scopes = self.scopes
        merges = [node for node in nodes if node.name == MERGE and len(scopes.values[node.results[0]]) == depth]
        inside = [node for node in nodes if node not in merges]

        def emit_branch(choice: int) -> list[Value]:
            taken, local = branch._replace(taken=choice), dict(mapping)
            self.emit_nodes([node for node in inside if scopes.nodes[node][depth] == taken], depth + 1, local)
            live = [(m, x) for m in merges for x in scopes.get_live_inputs(m) if scopes.values[x][depth] == taken]
            return [result for merge, value in live for result in self._build_merge_results(merge, value, local)]

        choices = range(branch.branch_count) if branch.is_case else (1, 0)
        regions = [build_region((), functools.partial(emit_branch, choice), YIELD) for choice in choices]
        results = [result for merge in merges for result in merge.results[:2]]
        selector = self._find_selector(nodes, branch)
        op = create_op(
            CASE if branch.is_case else IF,
            [mapping.get(selector, selector)],
            _get_unranked_types(results),
            None,
            regions,
        )
        mapping.update(zip(results, op.results, strict=True))

    def _find_selector(self, nodes: list[Operation], branch: Branch) -> Value:
        """Returns the selector operand of one of the Switches, which is guaranteed to be emitted before `nodes`."""
        for value in (value for node in nodes for op in node.walk() for value in op.operands):
            last = self.scopes.values.get(value, ())[-1:]
            is_same = last and isinstance(last[0], Branch) and last[0].selector is branch.selector
            if is_same and (switch := value.get_defining_op(*SWITCHES)):
                return switch.operands[1]
        raise nodes[0].make_error("it is not reachable from a Switch")

    def _emit_loop(self, nodes: list[Operation], depth: int, mapping: Mapping) -> None:
        direct_nodes = [node for node in nodes if len(self.scopes.nodes[node]) == depth + 1]
        merges = [node for node in direct_nodes if is_loop_variable(node)]
        conditions, enters, exits = (
            [n for n in direct_nodes if n.name == name] for name in (LOOP_CONDITION, ENTER, EXIT)
        )
        sinks = [sink for merge in merges for source in get_producers(merge) for sink in _get_sinks(source)]
        if len(conditions) != 1 or len(sinks) != len(merges) or not set(sinks) <= set(direct_nodes):
            raise nodes[0].make_unsupported_error("a loop without one LoopCond, and one NextIteration for each Merge")
        for enter in enters:
            self._emit_node(enter, mapping)
        inside = set(nodes) - {*merges, *enters}

        def get_dependencies(node: Operation) -> list[Operation]:
            if is_loop_switch(node) and node.operands[1].op is conditions[0]:
                return []
            return [
                other
                for producer in get_producers(node)
                for other in (producer, *_get_sinks(producer))
                if other in inside
            ]

        def emit_region(roots: list[Operation], *arguments: Value) -> list[Value]:
            local = mapping | {merge.results[0]: value for merge, value in zip(merges, arguments, strict=True)}
            needed = _find_reachable(roots, get_dependencies)
            self.emit_nodes([node for node in nodes if node in needed], depth + 1, local)
            return [local.get(value := get_data_operands(root)[0], value) for root in roots]

        variables = [merge.results[0] for merge in merges]
        initial = [self.scopes.get_live_inputs(merge)[0] for merge in merges]
        if not all(value.get_defining_op(ENTER) for value in initial):
            raise nodes[0].make_unsupported_error("a loop variable that does not start at an Enter")
        regions = [
            build_region(_get_unranked_types(variables), functools.partial(emit_region, roots), YIELD)
            for roots in (conditions, sinks)
        ]
        loop = create_op(LOOP, [mapping[value] for value in initial], _get_unranked_types(variables), None, regions)
        final = dict(zip(variables, loop.results, strict=True))
        for exit in exits:
            switch = exit.operands[0].op
            if not (switch and is_loop_switch(switch) and switch.operands[0] in final):
                raise exit.make_unsupported_error("an Exit of anything but a loop variable")
            mapping[exit.results[0]] = final[switch.operands[0]]


def _get_unranked_types(values: Iterable[Value]) -> list[Tensor]:
    return [Tensor(None, value.element) for value in values]

"""Assigns each subgraph a device, minimizing the total compute and transfer cost.

With a host and one accelerator this is a minimum cut, which is exact and takes polynomial time.
"""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence

from tensorkiln.dialects import func
from tensorkiln.dialects.func.inlining import drop_unused_functions
from tensorkiln.ir import Operation, Symbol
from tensorkiln.partition.costs import estimate_transfer_cost
from tensorkiln.partition.description import (
    COST,
    CPU,
    DEFAULT,
    DEVICE,
    INTERFACE,
    REASON,
    Device,
    get_host_functions,
    get_subgraph_calls,
)
from tensorkiln.partition.subgraphs import get_alternatives

HOST, ACCELERATOR = "host", "accelerator"
Transfer = tuple[float, Iterable[Hashable]]  # (cost, endpoints); incurred once if the endpoints span both devices


def pick_subgraphs(module: Operation, accelerator: Device = DEFAULT) -> None:
    subgraphs = get_alternatives(module)
    for function in get_host_functions(module):
        calls = get_subgraph_calls(function)
        call_indices = {call: position for position, call in enumerate(calls)}
        costs = []
        for call in calls:
            variants = subgraphs[call[INTERFACE]]
            if not variants.keys() & {CPU.name, accelerator.name}:
                raise call.make_error(f"it has no subgraph for {CPU.name} or {accelerator.name}")
            host_cost, accelerator_cost = (
                variants[d.name][COST] if d.name in variants else math.inf for d in (CPU, accelerator)
            )
            costs.append((host_cost, accelerator_cost))
        values = [*function.body.arguments, *(result for op in function.body for result in op.results)]
        transfers = [
            (
                estimate_transfer_cost(value, accelerator),
                [call_indices.get(op, HOST) if op else HOST for op in (value.op, *value.users)],
            )
            for value in values
        ]
        offloaded = solve_min_cut(costs, transfers)
        for call, (host_cost, accelerator_cost) in zip(calls, costs, strict=True):
            chosen = subgraphs[call[INTERFACE]][accelerator.name if call_indices[call] in offloaded else CPU.name]
            call.attributes.update({"callee": Symbol(chosen["sym_name"]), DEVICE: chosen[DEVICE]})
            if math.isfinite(host_cost + accelerator_cost):
                estimates = f"{host_cost:.0f} us on {CPU.name} and {accelerator_cost:.0f} us on {accelerator.name}"
                call.attributes[REASON] = f"cheapest with transfers; alone it takes about {estimates}"
    if func.get_entry_points(module):
        drop_unused_functions(module)


def solve_min_cut(costs: Sequence[tuple[float, float]], transfers: Iterable[Transfer]) -> set[int]:
    """Returns the indices of subgraphs to offload, given (host, accelerator) `costs`. Ties favor the host."""
    capacity: dict[Hashable, dict[Hashable, float]] = defaultdict(lambda: defaultdict(float))
    for subgraph, (host_cost, accelerator_cost) in enumerate(costs):
        capacity[ACCELERATOR][subgraph], capacity[subgraph][HOST] = host_cost, accelerator_cost
    for value, (cost, endpoints) in enumerate(transfers):
        capacity["in", value]["out", value] = cost
        for endpoint in endpoints:
            capacity[endpoint]["in", value] = capacity["out", value][endpoint] = math.inf
    while HOST in (parents := _find_reachable(capacity)):
        path, node = [], HOST
        while node != ACCELERATOR:
            path.append((parents[node], node))
            node = parents[node]  # type: ignore[assignment]
        flow = min(capacity[start][end] for start, end in path)
        for start, end in path:
            capacity[start][end] -= flow
            capacity[end][start] += flow
    return {node for node in parents if isinstance(node, int)}


def _find_reachable(capacity: dict[Hashable, dict[Hashable, float]]) -> dict[Hashable, Hashable]:
    """Breadth-first search of the residual graph. Maps each reachable node to its predecessor."""
    parents: dict[Hashable, Hashable] = {ACCELERATOR: ACCELERATOR}
    queue = deque(parents)
    while queue and HOST not in parents:
        start = queue.popleft()
        for end, residual in capacity[start].items():
            if residual > 0 and end not in parents:
                parents[end] = start
                queue.append(end)
    return parents

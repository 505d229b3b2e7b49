"""Partitions a function into subgraphs, each of which runs on one device.

A subgraph is a private function with a `tac.device`. Its alternatives for other devices share its
`tac.interface_name`, which the call to it has too.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator

from tensorkiln.dialects import func
from tensorkiln.ir import Block, Operation, Symbol, Value, create_op, insert_before, insert_op
from tensorkiln.partition.description import (
    CPU,
    DEFAULT,
    DEVICE,
    INTERFACE,
    REASON,
    Device,
    get_host_functions,
    get_subgraph_calls,
    is_placeable,
)
from tensorkiln.rewrite import erase_dead_code


def annotate_devices(module: Operation, accelerator: Device = DEFAULT) -> None:
    for function in get_host_functions(module):
        for op in filter(is_placeable, function.body):
            reason = accelerator.check_nested_legality(op)
            op.attributes.update({DEVICE: CPU.name, REASON: reason} if reason else {DEVICE: accelerator.name})


def raise_subgraphs(module: Operation) -> None:
    count = 0
    for function in get_host_functions(module):
        for device, ops in list(_cluster_by_device(function.body)):
            _outline_subgraph(module, ops, function.body.terminator, {DEVICE: device, INTERFACE: f"func_{count}"})
            count += 1


def _get_inputs(op: Operation) -> list[Value]:
    return [*op.operands, *(op.get_captures() if op.regions else ())]


def _cluster_by_device(block: Block) -> Iterator[tuple[str, list[Operation]]]:
    """Yields (device, ops) clusters in topological order, staying on a device while it has ready ops.

    Effects keep their order, and a loop depends on earlier effects: its termination may rely on a preceding check.
    """
    ops = list(filter(is_placeable, block))
    position = {op: index for index, op in enumerate(ops)}
    pending_counts: dict[Operation, int] = {}
    successors: dict[Operation, list[Operation]] = defaultdict(list)
    ready: dict[str, list[int]] = defaultdict(list)
    last_effect = None

    def mark_ready(op: Operation) -> None:
        heapq.heappush(ready[str(op.attributes.get(DEVICE, CPU.name))], position[op])

    for op in ops:
        dependencies: set[Operation | None] = {value.op for value in _get_inputs(op) if value.op in position}
        if op.has_effect or op.regions:
            dependencies.add(last_effect)
        last_effect = op if op.has_effect else last_effect
        for predecessor in filter(None, dependencies):
            successors[predecessor].append(op)
        pending_counts[op] = len(dependencies - {None})
        if not pending_counts[op]:
            mark_ready(op)
    while any(ready.values()):
        _, device = min((queue[0], device) for device, queue in ready.items() if queue)
        cluster = []
        while ready[device]:
            cluster.append(op := ops[heapq.heappop(ready[device])])
            for successor in successors[op]:
                pending_counts[successor] -= 1
                if not pending_counts[successor]:
                    mark_ready(successor)
        yield device, cluster


def _outline_subgraph(module: Operation, ops: list[Operation], end: Operation, attributes: dict[str, str]) -> None:
    inside = {inner for op in ops for inner in op.walk()}
    inputs = list(dict.fromkeys(value for op in ops for value in _get_inputs(op) if value.op not in inside))
    outputs = [result for op in ops for result in op.results if not inside.issuperset(result.users)]

    def build_body(*arguments: Value) -> list[Value]:
        mapping = dict(zip(inputs, arguments, strict=True))
        for op in ops:
            insert_op(op.clone(mapping))
        return [mapping[output] for output in outputs]

    name = f"{attributes[INTERFACE]}_{attributes[DEVICE]}"
    func.define_function(
        module, name, [value.type for value in inputs], build_body, sym_visibility="private", **attributes
    )
    with insert_before(end):
        call = create_op("func.call", inputs, [value.type for value in outputs], {"callee": Symbol(name), **attributes})
    for op in ops:
        op.erase()
    for output, result in zip(outputs, call.results, strict=True):
        output.replace_uses(result)


def get_alternatives(module: Operation) -> dict[str, dict[str, Operation]]:
    """The subgraphs by interface, then by device."""
    subgraphs: dict[str, dict[str, Operation]] = defaultdict(dict)
    for function in func.get_functions(module).values():
        if INTERFACE in function.attributes:
            subgraphs[function[INTERFACE]][function[DEVICE]] = function
    return subgraphs


def fold_constants(module: Operation) -> None:
    """Copies constant operands into subgraphs, so that weights stay on the device and kernels can specialize."""
    subgraphs = get_alternatives(module)
    calls: dict[str, list[Operation]] = defaultdict(list)
    for call in (call for function in get_host_functions(module) for call in get_subgraph_calls(function)):
        calls[call[INTERFACE]].append(call)
    for interface, (call, *others) in calls.items():
        if others:
            continue
        for function in subgraphs[interface].values():
            body, first = function.body, function.body.first
            pairs = list(zip(body.arguments, call.operands, strict=True))
            for argument, operand in pairs:
                if operand.op and operand.constant is not None:
                    argument.replace_uses(body.insert(operand.op.clone({}), first).result)
            body.arguments = [argument for argument, operand in pairs if operand.constant is None]
            func.update_type(function)
        call.set_operands([operand for operand in call.operands if operand.constant is None])
    erase_dead_code(module)


def add_alternatives(module: Operation, accelerator: Device = DEFAULT) -> None:
    for interface, variants in get_alternatives(module).items():
        original = next(iter(variants.values()))
        for device in (CPU, accelerator):
            if device.name not in variants and not any(
                map(device.check_nested_legality, filter(is_placeable, original.body))
            ):
                variants[device.name] = copy = module.body.insert(original.clone({}))
                copy.attributes.update({"sym_name": f"{interface}_{device.name}", DEVICE: device.name})
        for device in (CPU, accelerator):
            if function := variants.get(device.name):
                device.legalize_function(function)
                for op in filter(is_placeable, function.body):
                    op.attributes[DEVICE] = device.name

"""Promotes state to SSA values: read once at function entry, threaded through control flow, written at exit."""

from tensorkiln.dialects import func
from tensorkiln.ir import Block, Operation, Value, build_value, create_op, insert_before, insert_into
from tensorkiln.ir.types import get_tensor_type

ACCESSES = ("tk.read_state", "tk.write_state")


def promote_state(module: Operation) -> None:
    declared = {op["name"]: get_tensor_type(op["initial"]) for op in module.body if op.name == "tk.state"}
    for function in func.get_functions(module).values():
        accesses = [op for op in function.walk() if op.name in ACCESSES]
        for op in accesses:
            (value,) = op.operands or op.results
            if value.type != declared.get(op["name"]):
                raise op.make_error(
                    f"the state {op['name']!r} is {declared.get(op['name'], 'undeclared')}, not {value.type}"
                )
        ops = list(function.body)
        with insert_into(function.body, function.body.first):
            names = dict.fromkeys(op["name"] for op in accesses)
            initial = {name: build_value("tk.read_state", type=declared[name], name=name) for name in names}
        final = _thread_state(ops, dict(initial))
        with insert_before(function.body.terminator):
            for name, value in final.items():
                if value is not initial[name]:
                    create_op("tk.write_state", [value], None, {"name": name})


def _thread_state(ops: list[Operation], current: dict[str, Value]) -> dict[str, Value]:
    for op in ops:
        if op.name == "tk.read_state":
            op.replace([current[op["name"]]])
        elif op.name == "tk.write_state":
            current[op["name"]] = op.operands[0]
            op.erase()
        elif op.regions:
            written = list(dict.fromkeys(inner["name"] for inner in op.walk() if inner.name == "tk.write_state"))
            for region in op.regions:
                _thread_region(op, region.block, written, dict(current))
            if op.name == "stablehlo.while":
                op.set_operands([*op.operands, *(current[name] for name in written)])
            current |= {name: Value(current[name].type, op) for name in written}
            op.results = (*op.results, *(current[name] for name in written))
    return current


def _thread_region(op: Operation, block: Block, written: list[str], current: dict[str, Value]) -> None:
    if op.name == "stablehlo.while":
        current |= {name: Value(current[name].type) for name in written}
        block.arguments += [current[name] for name in written]
    final = _thread_state(list(block), dict(current))
    if op.name != "stablehlo.while" or block is not op.body:
        block.terminator.set_operands([*block.terminator.operands, *(final[name] for name in written)])
    elif final != current:
        raise op.make_unsupported_error("a loop whose condition writes state")

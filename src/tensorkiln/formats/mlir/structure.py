"""Checks structural invariants of modules and functions that passes assume and only parsed input can violate."""

from tensorkiln.ir import Block, Operation, Region, Symbol
from tensorkiln.ir.types import Function


def check_structure(root: Operation) -> None:
    for op in root.walk():
        if check := _CHECKS.get(op.name):
            check(op)


def _check_module(op: Operation) -> None:
    if len(op.regions) != 1 or len(op.regions[0].blocks) > 1:
        raise op.make_error("it needs one region of one block")
    if not op.regions[0].blocks:
        op.regions = (Region(Block()),)
        op.regions[0].owner = op
    seen = set()
    for function in op.body:
        if function.name == "func.func" and isinstance(name := function["sym_name"], str):
            if name in seen:
                raise function.make_error(f"@{name} is defined twice")
            seen.add(name)


def _check_function(op: Operation) -> None:
    type = op["function_type"]
    if not (isinstance(type, Function) and isinstance(op["sym_name"], str) and len(op.regions) == 1):
        raise op.make_error("it needs a name, a function type and one region")
    if not (isinstance(op["sym_visibility"], str) and op["sym_visibility"] in ("public", "private", "nested")):
        raise op.make_error("its visibility must be public, private or nested")
    for name, types in (("arg_attrs", type.inputs), ("res_attrs", type.results)):
        entries = op.attributes.get(name, ({},) * len(types))
        if not isinstance(entries, tuple) or [isinstance(entry, dict) for entry in entries] != [True] * len(types):
            raise op.make_error(f"{name} must hold {len(types)} dictionaries")
    blocks = op.regions[0].blocks
    if blocks and tuple(argument.type for argument in blocks[0].arguments) != type.inputs:
        raise op.make_error("its arguments differ from its type")
    for block in blocks:
        if block.last is None:
            raise op.make_error("it has an empty block")
        if block.last.name == "func.return" and tuple(x.type for x in block.last.operands) != type.results:
            raise block.last.make_error(f"the function's results are {list(type.results)}")


def _check_call(op: Operation) -> None:
    if not isinstance(op["callee"], Symbol):
        raise op.make_error("its callee must be a function")


_CHECKS = {"builtin.module": _check_module, "func.func": _check_function, "func.call": _check_call}

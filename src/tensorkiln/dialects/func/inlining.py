"""Call inlining and dead function elimination."""

from collections.abc import Iterator
from typing import Any

from tensorkiln.dialects import func
from tensorkiln.errors import UnsupportedError
from tensorkiln.ir import Block, Operation, Symbol, inline_block, insert_before

CALLEE_ATTRIBUTE = {"func.call": "callee", "stablehlo.composite": "decomposition"}
MAX_CALL_DEPTH = 200


def inline_calls(module: Operation) -> None:
    functions = func.get_functions(module)
    finished: set[Block] = set()

    def inline_callees(function: Operation, depth: int) -> Block:
        if depth > MAX_CALL_DEPTH:
            raise UnsupportedError(f"@{function['sym_name']} is recursive, or call depth exceeds {MAX_CALL_DEPTH}")
        if function.body not in finished:
            for call in [op for op in function.body.walk() if op.name in CALLEE_ATTRIBUTE]:
                if call.block is None:  # it was in a region of a composite
                    continue
                symbol = call[CALLEE_ATTRIBUTE[call.name]]
                callee = inline_callees(functions.get(symbol.name) or func.resolve_symbol(call, symbol), depth + 1)
                expected = len(callee.arguments), len(callee.terminator.operands)
                if (actual := (len(call.operands), len(call.results))) != expected:
                    raise call.make_error(f"@{symbol.name} has the (argument, result) counts {expected}, got {actual}")
                with insert_before(call):
                    call.replace(inline_block(callee, call.operands))
            finished.add(function.body)
        return function.body

    drop_unused_functions(module)
    for function in func.get_functions(module).values():
        inline_callees(function, 0)
    drop_unused_functions(module)


def drop_unused_functions(module: Operation) -> None:
    unused = func.get_functions(module)
    pending = [op for op in module.body if op.name != "func.func" or op["sym_visibility"] == "public"]
    for root in pending:
        unused.pop(root.attributes.get("sym_name", ""), None)
    while pending:
        for op in pending.pop().walk():
            pending += [unused.pop(name) for name in _find_symbols(op.attributes) if name in unused]
    for function in unused.values():
        function.erase()


def _find_symbols(attribute: Any) -> Iterator[str]:
    if isinstance(attribute, Symbol):
        yield attribute.name
    elif isinstance(attribute, tuple | dict):
        for inner in attribute.values() if isinstance(attribute, dict) else attribute:
            yield from _find_symbols(inner)

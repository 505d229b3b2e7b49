"""Modules and functions.

A public function is an entry point. The attributes `tk.inputs` and `tk.outputs` name its arguments and results.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.ir import (
    REQUIRED,
    Block,
    Operation,
    Region,
    Symbol,
    Trait,
    Value,
    build_region,
    insert_into,
    make_declarer,
)
from tensorkiln.ir.types import Function, Type

_SYMBOL = Trait.ISOLATED | Trait.EFFECT

make_declarer("builtin")("module", "", None, _SYMBOL, regions=1)
op = make_declarer("func")
op("func", "", None, _SYMBOL, regions=1, sym_name=REQUIRED, function_type=REQUIRED, sym_visibility="public")
op("return", "values*", None, Trait.TERMINATOR)
op("call", "arguments*", None, Trait.EFFECT, callee=REQUIRED)


def create_module() -> Operation:
    return Operation("builtin.module", regions=[Region(Block())])


def define_function(
    module: Operation,
    name: str,
    inputs: Iterable[Type],
    body: Callable[..., Value | Sequence[Value]],
    **attributes: Any,
) -> Operation:
    """Adds a function to `module`. `body` is called with the function's arguments and builds its ops."""
    with insert_into(module.body):
        function = Operation(
            "func.func", (), (), {"sym_name": name, **attributes}, [build_region(inputs, body, "func.return")]
        )
    update_type(function)
    return module.body.insert(function)


def update_type(function: Operation) -> None:
    """Sets `function_type` from the types of the function's arguments and returned values."""
    arguments, results = function.body.arguments, function.body.terminator.operands
    function.attributes["function_type"] = Function(tuple(a.type for a in arguments), tuple(r.type for r in results))


def get_functions(module: Operation) -> dict[str, Operation]:
    return {op["sym_name"]: op for op in module.body if op.name == "func.func"}


def get_entry_points(module: Operation) -> dict[str, Operation]:
    return {name: op for name, op in get_functions(module).items() if op["sym_visibility"] == "public"}


def get_module(op: Operation) -> Operation:
    while op.name != "builtin.module" and (parent := op.parent):
        op = parent
    return op


def resolve_symbol(user: Operation, symbol: Symbol) -> Operation:
    """Returns the function named `symbol` in the module that contains `user`."""
    if (function := get_functions(get_module(user)).get(symbol.name)) is None:
        raise ModelError(f"{user.name} at {user.location}: there is no function @{symbol.name} with a body")
    return function


def get_input_names(function: Operation) -> tuple[str, ...]:
    default = tuple(f"arg{index}" for index in range(len(function.body.arguments)))
    return tuple(function.attributes.get("tk.inputs", default))


def get_output_names(function: Operation) -> tuple[str, ...]:
    default = tuple(f"output_{index}" for index in range(len(function.body.terminator.operands)))
    return tuple(function.attributes.get("tk.outputs", default))

"""Lowers resource variables to state. Initializer functions are evaluated at compile time."""

from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln import evaluate
from tensorkiln.dialects import func
from tensorkiln.dialects.func.inlining import drop_unused_functions
from tensorkiln.errors import InputError
from tensorkiln.ir import Operation, Symbol, Value, build_value, create_op
from tensorkiln.ir.limits import check_tensor
from tensorkiln.ir.types import Array, Tensor, get_tensor_type
from tensorkiln.lowering.tfl_to_stablehlo.common import cast_from_storage, get_storage
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()


def _get_or_create_state(op: Operation, prototype: Value) -> Operation:
    """Returns the `tk.state` for the handle of `op`. The first use creates it, with the type of `prototype`."""
    if not (handle := op.operands[0].get_defining_op("tfl.var_handle")):
        raise op.make_unsupported_error("a choice between variables that depends on the data")
    module, name = func.get_module(op), f"{handle['container']}/{handle['shared_name']}"
    for state in module.body:
        if state.name == "tk.state" and state["name"] == name:
            return state
    check_tensor(Tensor(prototype.shape, prototype.scalar))
    zeros = np.broadcast_to(np.zeros((), prototype.scalar.dtype), prototype.shape)
    return module.body.insert(Operation("tk.state", attributes={"name": name, "initial": zeros}), module.body.first)


@RULES.on("tfl.read_variable")
def _lower_read_variable(op: Operation) -> Value:
    state = _get_or_create_state(op, op.result)
    return cast_from_storage(
        build_value("tk.read_state", type=get_tensor_type(state["initial"]), name=state["name"]), op.result.element
    )


@RULES.on("tfl.assign_variable")
def _lower_assign_variable(op: Operation) -> Sequence[Value]:
    value = get_storage(op.operands[1])
    state = _get_or_create_state(op, value)
    if value.type != get_tensor_type(state["initial"]):
        raise op.make_unsupported_error(
            f"a variable that changes from {get_tensor_type(state['initial'])} to {value.type}"
        )
    create_op("tk.write_state", [value], attributes={"name": state["name"]})
    return ()


def run_initializers(module: Operation, lower: Callable[[Operation], None]) -> None:
    values: dict[str, Array] = {}
    finished: set[Operation] = set()
    for call in [op for op in module.walk() if op.name == "tfl.call_once"]:
        name = call["session_init_function"]
        function = func.resolve_symbol(call, name if isinstance(name, Symbol) else Symbol(name))
        call.erase()
        if function not in finished:
            finished.add(function)
            if function.body.arguments or any(op.name == "tfl.while" for op in function.walk()):
                raise call.make_unsupported_error("an initializer with inputs or loops")
            lower(function)
            try:
                evaluate.call_function(function, [], values)
            except InputError as error:
                raise call.make_error(str(error)) from None
    for state in module.body:
        if state.name == "tk.state" and state["name"] in values:
            state.attributes["initial"] = values[state["name"]]
    drop_unused_functions(module)

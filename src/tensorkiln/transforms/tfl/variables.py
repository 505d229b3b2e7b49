"""Lowers state to LiteRT resource variables, initialized by a `tfl.call_once` function."""

from collections.abc import Sequence

from tensorkiln.dialects import func, tfl
from tensorkiln.ir import Operation, Symbol, Value, build_value, create_op, insert_into
from tensorkiln.ir.types import Tensor
from tensorkiln.rewrite import RuleSet

INITIALIZER = "tk.initialize"
RULES = RuleSet()


def _build_handle(op: Operation) -> Value:
    return build_value("tfl.var_handle", type=Tensor((), tfl.RESOURCE), container="", shared_name=op["name"])


def _assign_variable(op: Operation, value: Value) -> Sequence[Value]:
    return create_op("tfl.assign_variable", [_build_handle(op), value], ()).results


@RULES.on("tk.read_state")
def _lower_read_state(op: Operation) -> Value | None:
    return (
        None
        if op.attributes.get("is_variable")
        else build_value("tfl.read_variable", _build_handle(op), type=op.result.type)
    )


@RULES.on("tk.write_state")
def _lower_write_state(op: Operation) -> Sequence[Value]:
    return _assign_variable(op, op.operands[0])


def lower_state(module: Operation) -> None:
    states = [op for op in module.body if op.name == "tk.state" and not op.attributes.get("is_variable")]
    if not states:
        return

    def build_initializer() -> Sequence[Value]:
        for state in states:
            _assign_variable(state, tfl.constant(state.detach()["initial"]))
        return ()

    RULES.apply(module)
    func.define_function(module, INITIALIZER, (), build_initializer, sym_visibility="private")
    for function in func.get_entry_points(module).values():
        with insert_into(function.body, function.body.first):
            create_op("tfl.call_once", (), (), {"session_init_function": Symbol(INITIALIZER)})

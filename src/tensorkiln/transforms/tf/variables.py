"""Variables and tables. Read-only ones become constants, and the others become state that persists across calls."""

from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.dialects import tf
from tensorkiln.dialects.tf.state_ops import SCATTERS
from tensorkiln.errors import ModelError
from tensorkiln.ir import Operation, Value, build_value, create_op, insert_before
from tensorkiln.ir.types import I32, Array, get_tensor_type
from tensorkiln.rewrite import erase_dead_code
from tensorkiln.transforms.tf.building import build_tf, constant

REFERENCES = ("tf.Variable", "tf.VariableV2")
VARIABLES = ("tf.VarHandleOp", *REFERENCES)
Access = Callable[..., Value]  # called with the op, the variable's value and the op's other operands


def _create_scatter_access(kind: str, is_nd: bool) -> Access:
    def build_update(op: Operation, value: Value, indices: Value, updates: Value) -> Value:
        if not is_nd:
            shape = build_tf("ConcatV2", build_tf("Shape", indices), list(value.shape[1:]), 0)
            indices, updates = build_tf("ExpandDims", indices, -1), build_tf("BroadcastTo", updates, shape)
        policy = op.attributes.get("bad_indices_policy", "")
        return build_tf(f"TensorScatter{kind}", value, indices, updates, bad_indices_policy=policy)

    return build_update


def _assign_slice(op: Operation, *operands: Value) -> Value:
    return build_tf("TensorStridedSliceUpdate", *operands, **{mask: op[mask] for mask in tf.MASKS})


_READS: dict[str, Access] = {
    "tf.ReadVariableOp": lambda op, value: value,
    "tf.VariableShape": lambda op, value: constant(value.shape, op.result.scalar.dtype),
    "tf.ResourceGather": lambda op, value, indices: build_tf(
        "GatherV2", value, indices, op["batch_dims"], batch_dims=op["batch_dims"]
    ),
    "tf.ResourceGatherNd": lambda op, value, indices: build_tf("GatherNd", value, indices),
}
_WRITES: dict[str, Access] = {
    **dict.fromkeys(("tf.AssignVariableOp", "tf.Assign"), lambda op, value, new: new),
    **dict.fromkeys(("tf.AssignAddVariableOp", "tf.AssignAdd"), lambda op, value, x: build_tf("AddV2", value, x)),
    **dict.fromkeys(("tf.AssignSubVariableOp", "tf.AssignSub"), lambda op, value, x: build_tf("Sub", value, x)),
    **dict.fromkeys(("tf.ResourceStridedSliceAssign", "tf.StridedSliceAssign"), _assign_slice),
    **{
        f"tf.{prefix}Scatter{nd}{kind}": _create_scatter_access(kind, bool(nd))
        for prefix in ("Resource", "")
        for nd in ("Nd", "")
        for kind in SCATTERS
    },
}


def _get_variable_name(value: Value) -> str | None:
    return str(op["shared_name"]) if (op := value.get_defining_op(*VARIABLES)) else None


def _lower_table_lookup(op: Operation, table: Operation) -> Value:
    keys, values = table["keys"], table["values"]
    if keys is None or values is None or keys.shape != values.shape or keys.ndim != 1 or not keys.size:
        raise op.make_unsupported_error("a table that is not initialized with constants")
    keys, first_indices = np.unique(keys, return_index=True)
    if op.name == "tf.LookupTableSizeV2":
        return constant(len(keys), np.int64)
    _, queries, default = op.operands
    bounds = build_tf("LowerBound", constant(keys[None]), build_tf("Reshape", queries, [1, -1]), out_type=I32)
    indices = build_tf("Reshape", build_tf("Minimum", bounds, len(keys) - 1), build_tf("Shape", queries))
    has_key = build_tf("Equal", build_tf("GatherV2", constant(keys), indices, 0), queries)
    return build_tf("SelectV2", has_key, build_tf("GatherV2", constant(values[first_indices]), indices, 0), default)


class _Variables:
    def __init__(self, initial: dict[str, Array], written: set[str | None]) -> None:
        self.initial = initial
        self.written = written

    def read_variable(self, name: str) -> Value:
        if name not in self.initial:
            raise ModelError(f"the variable {name[:200]!r} has no value: freeze the graph, or save it as a SavedModel")
        array = self.initial[name]
        return (
            build_value("tk.read_state", type=get_tensor_type(array), name=name)
            if name in self.written
            else constant(array)
        )

    def rewrite_op(self, op: Operation) -> Sequence[Value] | None:
        """Each op that has a reference variable as an operand reads it when that op executes."""
        name = _get_variable_name(op.operands[0]) if op.name in _READS or op.name in _WRITES else None
        operands = list(op.operands)
        for index, operand in enumerate(operands):
            if (reference := operand.get_defining_op(*REFERENCES)) and (index or name is None):
                operands[index] = self.read_variable(reference["shared_name"])
        op.set_operands(operands)
        if name is None:
            table = op.operands[0].get_defining_op("tf.HashTableV2") if op.name.startswith("tf.LookupTable") else None
            return [_lower_table_lookup(op, table)] if table else None
        value = self.read_variable(name)
        if op.name in _READS:
            return [_READS[op.name](op, value, *operands[1:])]
        new = _WRITES[op.name](op, value, *operands[1:])
        if new.element != value.element:
            raise op.make_error(f"it assigns {new.element} to a variable of {value.element}")
        if new.type != value.type:
            new = build_value("tf.EnsureShape", new, type=value.type, shape=value.shape)
        create_op("tk.write_state", [new], (), {"name": name})
        if value.op and not value.users:
            value.op.erase()
        return operands[: len(op.results)]


def mark_written_variables(module: Operation) -> None:
    """Prevents `freeze_variables` from freezing variables whose writers are about to be removed from `module`.

    Calls are not inlined yet, so any use of a resource handle other than a read counts as a write.
    """
    written = {
        _get_variable_name(operand)
        for op in module.walk()
        for operand in op.operands
        if (op.name in _WRITES if operand.get_defining_op(*REFERENCES) else op.name not in _READS)
    }
    for state in module.body:
        if state.name == "tk.state" and state["name"] in written:
            state.attributes["is_written_elsewhere"] = True


def freeze_variables(module: Operation) -> None:
    ops = [op for op in module.walk() if op.operands]
    states = {op["name"]: op for op in module.body if op.name == "tk.state"}
    written = {_get_variable_name(op.operands[0]) for op in ops if op.name in _WRITES}
    written |= {name for name, state in states.items() if state.attributes.get("is_written_elsewhere")}
    variables = _Variables({name: state["initial"] for name, state in states.items()}, written)
    for op in ops:
        with insert_before(op):
            if (results := variables.rewrite_op(op)) is not None:
                op.replace(results)
    used = {op["name"] for op in module.walk() if op.name in ("tk.read_state", "tk.write_state")}
    if not any(op.dialect == "tfl" for op in ops):  # LiteRT variables are accessed through other ops
        for name in states.keys() - used:
            states[name].erase()
    erase_dead_code(module)

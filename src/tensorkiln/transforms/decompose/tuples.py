"""Flattens tuples to their member tensors, including in function arguments and results."""

from collections.abc import Sequence

from tensorkiln.dialects import func
from tensorkiln.errors import RequirementError
from tensorkiln.ir import Operation, Value, build_value
from tensorkiln.ir.types import Opaque
from tensorkiln.rewrite import RuleSet
from tensorkiln.transforms.decompose.flatten import Flattening
from tensorkiln.transforms.decompose.predicates import get_tuple_members

FORWARDING_OPS = ("stablehlo.while", "stablehlo.if", "stablehlo.case", "stablehlo.return", "func.call", "func.return")


def _unpack_tuple(x: Value) -> Sequence[Value]:
    if not (tuple_op := x.get_defining_op("stablehlo.tuple")):
        raise RequirementError(f"a tuple must be defined by stablehlo.tuple, got {x!r}")
    return tuple_op.operands


def _pack_tuple(members: Sequence[Value]) -> Value:
    return build_value("stablehlo.tuple", *members, type=Opaque("tuple", tuple(member.type for member in members)))


TUPLES = Flattening(get_tuple_members, _unpack_tuple, _pack_tuple)
RULES = RuleSet()
RULES.on(*FORWARDING_OPS)(TUPLES.flatten_op)


@RULES.on("stablehlo.get_tuple_element")
def _fold_tuple_element(op: Operation) -> Value | None:
    tuple_op = op.operands[0].get_defining_op("stablehlo.tuple")
    if tuple_op and not 0 <= op["index"] < len(tuple_op.operands):
        raise op.make_error(f"index {op['index']} is out of range for a tuple of {len(tuple_op.operands)}")
    return tuple_op.operands[op["index"]] if tuple_op else None


def decompose_tuples(module: Operation) -> None:
    for function in func.get_functions(module).values():
        if function.regions[0].blocks:
            declared = function["function_type"]
            TUPLES.flatten_block(function.body)
            RULES.apply(function)
            func.update_type(function)
            if function["function_type"] != declared:  # these list one entry per tuple
                for name in ("tk.inputs", "tk.outputs", "arg_attrs", "res_attrs"):
                    function.attributes.pop(name, None)

"""The final legality check before optimization: a kernel generator must support every op and type."""

from tensorkiln.errors import UnsupportedError
from tensorkiln.ir import Operation
from tensorkiln.ir.types import BOOL, Scalar, Type
from tensorkiln.transforms.decompose.predicates import COMBINING, get_element_types, is_supported, iter_defined_values

# Allowed element kinds, for ops that are not defined on all kinds.
_OP_NAMES_BY_KINDS = {
    "f": """ceil floor round_nearest_afz round_nearest_even is_finite reduce_precision sqrt rsqrt cbrt exponential
         exponential_minus_one exp2 log log_plus_one log2 fma logistic tanh sine cosine tan atan2""",
    "iu": "shift_left shift_right_arithmetic shift_right_logical popcnt count_leading_zeros",
    "biu": "and or xor not",
    "fiu": "subtract divide remainder power negate sign",
}
KINDS = {f"stablehlo.{name}": kinds for kinds, names in _OP_NAMES_BY_KINDS.items() for name in names.split()}


def check_legality(module: Operation) -> None:
    unsupported_ops: dict[str, Operation] = {}
    for op in module.walk():
        if not is_supported(op):
            target = f" @{op['call_target_name']}" if op.name == "stablehlo.custom_call" else ""
            unsupported_ops.setdefault(op.name + target, op)
    if unsupported_ops:
        raise UnsupportedError(
            "unsupported ops: " + ", ".join(f"{name} at {op.location}" for name, op in unsupported_ops.items())
        )
    for value in iter_defined_values(module):
        if not isinstance(value.element, Scalar) or value.element.kind == "c":
            op_for_error = value.op or next(iter(value.users), module)
            raise op_for_error.make_unsupported_error(f"the type {value.type}")
    for op in module.walk():
        if op.name in (*COMBINING, "stablehlo.sort", "stablehlo.select_and_scatter"):
            _check_regions(op)
        elif op.name in KINDS and op.operands[0].scalar.kind not in KINDS[op.name]:
            raise op.make_error(f"it is not defined on {op.operands[0].element}")


def _check_regions(op: Operation) -> None:
    """Checks the region signatures: kernels load and store by operand type, and assume that the regions match."""
    results = get_element_types(op.results)
    signatures: list[tuple[list[Type], list[Type]]] = [(2 * results, results)]
    is_valid = len(op.operands) == 2 * len(results) + (op.name == "stablehlo.scatter")
    if op.name == "stablehlo.sort":
        signatures, is_valid = [([element for element in results for _ in range(2)], [BOOL])], True
    elif op.name == "stablehlo.select_and_scatter":
        signatures.insert(0, (2 * results, [BOOL]))
        is_valid = get_element_types(op.operands) == 3 * results and not op.operands[2].rank
    blocks = [region.block for region in op.regions]
    if not is_valid or signatures != [
        (get_element_types(block.arguments), get_element_types(block.terminator.operands)) for block in blocks
    ]:
        raise op.make_error(
            f"its region signatures do not match its operand types ({', '.join(str(x.type) for x in op.operands)})"
        )

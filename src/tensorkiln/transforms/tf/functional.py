"""Converts between control flow representations: ops that reference functions, ops with regions, and `tfl` ops."""

import functools
from collections.abc import Sequence
from typing import Any

from tensorkiln.dialects import func
from tensorkiln.dialects.func.inlining import inline_calls
from tensorkiln.dialects.tf.state_ops import DECLARED, is_handle
from tensorkiln.ir import (
    Block,
    Operation,
    Region,
    Symbol,
    Value,
    build_region,
    build_value,
    create_op,
    inline_block,
    insert_before,
)
from tensorkiln.ir.types import BOOL, Tensor
from tensorkiln.rewrite import RuleSet
from tensorkiln.transforms.tf.building import build_tf
from tensorkiln.transforms.tf.regions import BRANCHES, CASE, IF, LOOP, YIELD, get_blocks, verify_regions

TFL_NAMES = {LOOP: "tfl.while", IF: "tfl.if", YIELD: "tfl.yield"}
TO_REGIONS = RuleSet()


def _build_call(user: Operation, callee: Any, *arguments: Value) -> Sequence[Value]:
    if not isinstance(callee, Symbol):
        raise user.make_error(f"its callee must be a function symbol, got {callee!r:.80}")
    function = func.resolve_symbol(user, callee)
    signature = function["function_type"]
    if any(isinstance(type, Tensor) and is_handle(type.element) for type in signature.inputs):
        function.attributes["sym_visibility"] = "private"  # an external caller cannot pass a handle
    return create_op("func.call", arguments, signature.results, {"callee": callee}).results


@TO_REGIONS.on("tf.PartitionedCall", "tf.StatefulPartitionedCall", "tf.LegacyCall")
def _convert_call(op: Operation) -> Sequence[Value]:
    return _build_call(op, op["f"], *op.operands)


def _build_region_op(name: str, op: Operation, operands: Sequence[Value], regions: list[Region]) -> Sequence[Value]:
    new = create_op(name, operands, [result.type for result in op.results], None, regions)
    verify_regions(new)
    return new.results


@TO_REGIONS.on("tf.While", "tf.StatelessWhile")
def _convert_while(op: Operation) -> Sequence[Value]:
    types = [Tensor(None, operand.element) for operand in op.operands]
    regions = [build_region(types, functools.partial(_build_call, op, op[name]), YIELD) for name in ("cond", "body")]
    return _build_region_op(LOOP, op, op.operands, regions)


@TO_REGIONS.on("tf.If", "tf.StatelessIf", "tf.Case", "tf.StatelessCase")
def _convert_branches(op: Operation) -> Sequence[Value]:
    is_case = op.name.endswith("Case")
    callees = op["branches"] if is_case else (op["then_branch"], op["else_branch"])
    if not isinstance(callees, tuple):
        raise op.make_error(f"the attribute branches must be a list, got {callees!r:.80}")
    regions = [
        build_region((), functools.partial(_build_call, op, callee, *op.operands[1:]), YIELD) for callee in callees
    ]
    return _build_region_op(CASE if is_case else IF, op, op.operands[:1], regions)


def convert_to_regions(module: Operation) -> None:
    """Converts functional control flow to ops with regions. Each region calls the original function."""
    for op in module.walk():
        if op.name in (LOOP, *BRANCHES):
            verify_regions(op)
    TO_REGIONS.apply(module)


def inline_functions(module: Operation) -> None:
    """Inlines all calls, so that each handle can be traced from its defining op."""
    convert_to_regions(module)
    inline_calls(module)


def _convert_to_bool(value: Value) -> Value:
    scalar = Tensor((), BOOL)
    return value if value.type == scalar else build_value("tf.ToBool", value, type=scalar)


def _build_if_tree(index: Value, branches: Sequence[Block], first: int, op: Operation) -> Sequence[Value]:
    """Builds a Case as a binary tree of Ifs. An out-of-range `index` selects the last of `branches`."""
    if len(branches) == 1:
        return inline_block(branches[0], ())
    half = len(branches) // 2
    is_in_first_half = build_tf(
        "LogicalAnd", build_tf("GreaterEqual", index, first), build_tf("Less", index, first + half)
    )
    halves = ((branches[:half], first), (branches[half:], first + half))
    regions = [build_region((), functools.partial(_build_if_tree, index, *part, op), "tfl.yield") for part in halves]
    return create_op("tfl.if", [is_in_first_half], [result.type for result in op.results], None, regions).results


def convert_to_tfl(module: Operation) -> None:
    for op in reversed(list(module.walk())):
        if op.name == CASE:
            with insert_before(op):
                op.replace(_build_if_tree(op.operands[0], get_blocks(op), 0, op))
        elif op.name in TFL_NAMES:
            if op.name != YIELD:
                test = op.body.terminator if op.name == LOOP else op
                with insert_before(test):
                    test.set_operands([_convert_to_bool(test.operands[0])])
            op.name, op.attributes = TFL_NAMES[op.name], {}
        elif op.name in DECLARED:
            raise op.make_unsupported_error(
                "a handle that is an input, an output, nested in another or selected at run time"
            )

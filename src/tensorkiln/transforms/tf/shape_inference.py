"""Refining types from arguments to results.

Loop variables are first assumed to keep their initial shapes, and are widened until the body reaches a fixed point.
Nothing is folded while types are speculative.
"""

import functools
from collections.abc import Sequence

from tensorkiln.dialects import func, tf, tfl
from tensorkiln.dialects.tf.state_ops import DECLARED, is_handle
from tensorkiln.errors import ModelError, RequirementError
from tensorkiln.ir import Block, Operation, Value, inline_block, insert_before
from tensorkiln.ir.types import Tensor, Type
from tensorkiln.ir.verify import verify_operands
from tensorkiln.lowering.tf_to_tfl.inference import infer_result_types
from tensorkiln.transforms.tf.control import get_taken_branch
from tensorkiln.transforms.tf.folding import fold_constants
from tensorkiln.transforms.tf.regions import BRANCHES, LOOP, get_blocks, get_function_bodies, get_yields


def refine_type(declared: Type, inferred_type: Type) -> Type:
    """Returns `declared`, with its dynamic dimensions taken from `inferred_type`."""
    if not (isinstance(declared, Tensor) and isinstance(inferred_type, Tensor)) or inferred_type.shape is None:
        return declared
    if declared.shape is None:
        return Tensor(inferred_type.shape, declared.element)
    if len(declared.shape) != len(inferred_type.shape):
        return declared
    return Tensor(
        tuple(b if a is None else a for a, b in zip(declared.shape, inferred_type.shape, strict=True)), declared.element
    )


def widen_type(first: Type, second: Type) -> Type:
    """Returns the most specific type that covers both `first` and `second`."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return first
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return Tensor(None, first.element)
    return Tensor(tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)), first.element)


def _try_infer_result_types(op: Operation) -> Sequence[Type] | None:
    """Returns None for invalid operands: `op` may be in a dead branch, so legalization reports the error."""
    if any(is_handle(value.element) for value in op.operands):
        return None
    try:
        if op.name in tfl.SHAPE_FUNCTIONS:
            verify_operands(op)
            return tfl.infer_result_types(op)
        return infer_result_types(op) if op.name in tf.RESULTS and op.name not in DECLARED else None
    except ModelError, RequirementError:
        return None


class _SpeculativeInference:
    """Type inference that can restart from the types that the values had before it ran."""

    def __init__(self) -> None:
        self._declared: dict[Value, Type] = {}

    def visit_op(self, op: Operation) -> None:
        if op.name == LOOP:
            self._visit_loop(op)
        elif op.name in BRANCHES:
            for inner in (inner for block in get_blocks(op) for inner in block):
                self.visit_op(inner)
            columns = zip(
                *([value.type for value in terminator.operands] for terminator in get_yields(op)), strict=True
            )
            self._set_types(op.results, [functools.reduce(widen_type, column) for column in columns])
        elif not all(_is_final(self._declared.get(result, result.type)) for result in op.results):
            self._set_types(
                op.results, _try_infer_result_types(op) or [Tensor(None, result.element) for result in op.results]
            )

    def _visit_loop(self, loop: Operation) -> None:
        condition, body = get_blocks(loop)
        types = [operand.type for operand in loop.operands]
        while True:
            self._set_types(body.arguments, types)
            for op in body:
                self.visit_op(op)
            wider = [widen_type(type, value.type) for type, value in zip(types, body.terminator.operands, strict=True)]
            if wider == types:
                break
            types = wider
        self._set_types(condition.arguments, types)
        for op in condition:
            self.visit_op(op)
        self._set_types(loop.results, types)

    def _set_types(self, values: Sequence[Value], types: Sequence[Type]) -> None:
        for value, type in zip(values, types, strict=False):
            value.type = refine_type(self._declared.setdefault(value, value.type), type)


def _is_final(type: Type) -> bool:
    return not isinstance(type, Tensor) or type.is_static


def infer_block(block: Block) -> None:
    for op in block:
        if op.name in BRANCHES and (taken := get_taken_branch(op)):
            infer_block(taken)
            with insert_before(op):
                op.replace(inline_block(taken, ()))
            continue
        with insert_before(op):
            constants = fold_constants(op)
        if constants:
            op.replace(constants)
            continue
        _SpeculativeInference().visit_op(op)
        if op.name in (LOOP, *BRANCHES):
            for inner in get_blocks(op):
                infer_block(inner)
            _SpeculativeInference().visit_op(op)


def infer_shapes(module: Operation) -> None:
    for body in get_function_bodies(module):
        infer_block(body)
        assert body.region and body.region.owner
        func.update_type(body.region.owner)

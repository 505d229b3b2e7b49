"""Loops and conditionals. Their regions are lowered first, since they determine the result shapes."""

import functools
from collections.abc import Callable, Sequence

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.ir import Block, Operation, Region, Value, create_op, inline_block, insert_before, insert_op
from tensorkiln.ir.types import BOOL, Tensor
from tensorkiln.lowering.tfl_to_stablehlo.bounded.values import bound_of, bounded, get_padded_value
from tensorkiln.lowering.tfl_to_stablehlo.common import cast_from_storage, get_storage
from tensorkiln.rewrite import RuleSet

MAX_TRACED_OPS = 150_000
MAX_TRACES_PER_OP = 8  # added to that budget per op of the module, so that large models are not rejected


class Tracer:
    """Adds the control flow rules. All traces share one op budget, so that nesting cannot multiply it."""

    def __init__(self, rules: RuleSet, module: Operation) -> None:
        self.rules = RuleSet(rules)
        self.rules.add_rule("tfl.while", functools.partial(_lower_while, self))
        self.rules.add_rule("tfl.if", functools.partial(_lower_if, self))
        self._op_budget = MAX_TRACED_OPS + MAX_TRACES_PER_OP * sum(1 for _ in module.walk())

    def lower_region(self, build_region: Callable[[], Region], live_values: Sequence[Value]) -> Region:
        """Builds a region with `build_region` and lowers it at the insertion point, keeping `live_values` alive."""
        if self._op_budget < 0:
            raise UnsupportedError("the model's loops change their shapes, and are too long to unroll")
        wrapper_op = create_op("tfl.lowering", live_values, (), None, [build_region()])
        self._op_budget -= len(list(wrapper_op.body)) + len(live_values) + 8
        try:
            self.rules.apply(wrapper_op)
        except ModelError:
            wrapper_op.erase()
            raise
        wrapper_op.detach().set_operands(())
        return wrapper_op.regions[0]

    def trace_block(self, block: Block, arguments: Sequence[Value]) -> Sequence[Value]:
        """Inserts the lowered ops of `block`, and returns the operands of its terminator."""
        *ops, terminator = self.lower_region(
            lambda: hlo.build_body((), lambda: _inline_block(block, arguments)), arguments
        ).block
        for op in ops:
            insert_op(op)
        results = terminator.operands
        terminator.erase()
        return results


def _inline_block(block: Block, arguments: Sequence[Value]) -> list[Value]:
    """Inlines `block`. Its arguments and results cross the region boundary with their storage types."""
    require(
        len(arguments) == len(block.arguments), f"a region takes {len(block.arguments)} arguments, got {len(arguments)}"
    )
    pairs = zip(arguments, block.arguments, strict=True)
    return list(
        map(get_storage, inline_block(block, [cast_from_storage(value, argument.element) for value, argument in pairs]))
    )


def _erase_regions(*regions: Region) -> None:
    Operation("tfl.lowering", regions=regions).erase()


def _build_predicate(condition: Value) -> Value:
    require(condition.size == 1, f"the condition must be one value, not {condition.shape}")
    return hlo.reshape(condition if condition.scalar is BOOL else condition.not_equals(0), ())


def _cast_to_result_types(op: Operation, values: Sequence[Value]) -> list[Value]:
    require(len(values) == len(op.results), f"expected {len(values)} results, got {len(op.results)}")
    return [cast_from_storage(value, result.element) for value, result in zip(values, op.results, strict=True)]


def _get_types(values: Sequence[Value]) -> list[Tensor]:
    return [Tensor(value.partial_shape, value.element) for value in values]


def _get_dynamic_extents(values: Sequence[Value]) -> list[tuple[int, Value] | None]:
    """Bounded tensors cross a region boundary padded, so their dynamic sizes must be the same values on both sides."""
    return [bound and (bound.axis, bound.used) for bound in map(bound_of, values)]


def _attach_bounds(padded_values: Sequence[Value], extents: Sequence[tuple[int, Value] | None]) -> list[Value]:
    return [bounded(x, *extent) if extent else x for x, extent in zip(padded_values, extents, strict=True)]


def _lower_if(tracer: Tracer, op: Operation) -> Sequence[Value]:
    (condition,), blocks = op.operands, [region.block for region in op.regions]
    predicate = _build_predicate(condition)
    if (constant := condition.constant) is not None:
        return _cast_to_result_types(op, _inline_block(blocks[not constant.all()], ()))
    region_builders = [
        functools.partial(hlo.build_body, (), functools.partial(_inline_block, block, ())) for block in blocks
    ]
    regions = [tracer.lower_region(build_region, ()) for build_region in region_builders]
    first, second = (region.block.terminator.operands for region in regions)
    types, extents = _get_types(list(map(get_padded_value, first))), _get_dynamic_extents(first)
    have_same_types = (types, extents) == (
        _get_types(list(map(get_padded_value, second))),
        _get_dynamic_extents(second),
    )
    if not (have_same_types and all(type.is_static for type in types)):
        shapes = f"{_get_types(first)} or {_get_types(second)}"
        _erase_regions(*regions)
        raise op.make_unsupported_error(f"a result whose shape depends on the data ({shapes})")
    for terminator in (region.block.terminator for region in regions):
        terminator.set_operands(list(map(get_padded_value, terminator.operands)))
    return _cast_to_result_types(
        op, _attach_bounds(create_op("stablehlo.if", [predicate], None, None, regions).results, extents)
    )


def _lower_while(tracer: Tracer, op: Operation) -> Sequence[Value]:
    """A loop whose shapes change between iterations is unrolled, if its condition is constant in each iteration."""
    condition, body = (region.block for region in op.regions)
    counts = [len(value_list) for value_list in (op.operands, body.arguments, body.terminator.operands)]
    require(len(set(counts)) == 1, f"the operands, the body's arguments and its results differ in count: {counts}")
    require(
        len(condition.terminator.operands) == 1,
        f"the condition must be one value, got {_get_types(condition.terminator.operands)}",
    )
    values: Sequence[Value] = list(map(get_storage, op.operands))
    iteration = 0
    while True:
        if iteration < 2:  # often only the first iteration changes a shape, by filling an empty list
            try:
                return _cast_to_result_types(op, _build_loop(tracer, op, values))
            except ModelError as error:
                loop_error = error
        if (should_continue := tracer.trace_block(condition, values)[0].constant) is None:
            raise loop_error
        if not should_continue.all():
            return _cast_to_result_types(op, values)
        values, iteration = tracer.trace_block(body, values), iteration + 1


def _build_loop(tracer: Tracer, op: Operation, values: Sequence[Value]) -> Sequence[Value]:
    """Loop-invariant values are not carried, so that weights and shapes remain constants in the body."""
    condition, body = (region.block for region in op.regions)
    pairs = zip(body.arguments, body.terminator.operands, strict=True)
    carried_indices = [index for index, (argument, returned) in enumerate(pairs) if argument is not returned]
    carried, extents = (
        [get_padded_value(values[index]) for index in carried_indices],
        _get_dynamic_extents([values[index] for index in carried_indices]),
    )
    types = _get_types(carried)

    def merge_with_invariants(padded_values: Sequence[Value]) -> list[Value]:
        replacements = dict(zip(carried_indices, _attach_bounds(padded_values, extents), strict=True))
        return [replacements.get(index, value) for index, value in enumerate(values)]

    def build_body(*arguments: Value) -> list[Value]:
        results = _inline_block(body, merge_with_invariants(arguments))
        return [results[index] for index in carried_indices]

    body_region = tracer.lower_region(lambda: hlo.build_body(types, build_body), values)
    next_values = body_region.block.terminator.operands
    if (
        _get_types(padded_values := list(map(get_padded_value, next_values))) != types
        or _get_dynamic_extents(next_values) != extents
    ):
        change = f"{_get_types([values[index] for index in carried_indices])} to {_get_types(next_values)}"
        _erase_regions(body_region)
        raise op.make_unsupported_error(f"a loop that changes {change} a number of times that depends on the data")
    body_region.block.terminator.set_operands(padded_values)
    condition_region = tracer.lower_region(
        lambda: hlo.build_body(types, lambda *new: _inline_block(condition, merge_with_invariants(new))), values
    )
    with insert_before(terminator := condition_region.block.terminator):
        terminator.set_operands([_build_predicate(*terminator.operands)])
    return merge_with_invariants(
        create_op("stablehlo.while", carried, None, None, [condition_region, body_region]).results
    )

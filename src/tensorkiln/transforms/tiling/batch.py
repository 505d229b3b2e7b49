"""Proving that the rows of a batch are independent, and rebuilding ops for a tile of them."""

from collections.abc import Sequence

from tensorkiln.dialects import func
from tensorkiln.dialects.stablehlo import CONTROL_FLOW, hlo
from tensorkiln.errors import UnsupportedError
from tensorkiln.ir import Block, Operation, Value, compact_array, inline_block, insert_before, insert_op
from tensorkiln.ir.types import Shape, Tensor
from tensorkiln.transforms.tiling.dimension_mapping import (
    BatchAxis,
    get_axis_labels,
    reshape_batch_axis,
    resize_attributes,
)
from tensorkiln.transforms.tiling.tiles import Span, Tile, extract_tile, insert_tile


class Batch:
    """Propagates the batch axis through `function`, from axis 0 of each input whose extent there is `size`."""

    def __init__(self, function: Operation, size: int) -> None:
        self.function, self.size = function, size
        self.rows = {x: BatchAxis(0) for x in function.body.arguments if x.shape[:1] == (size,)}
        self._aligned_operands: dict[
            tuple[Operation, int], BatchAxis
        ] = {}  # operands aligned with a batch axis, which they may lack
        self._propagate_block(function.body)
        for (op, position), rows in self._aligned_operands.items():
            if op.operands[position] not in self.rows and not _is_invariant_along(op.operands[position], rows.axis):
                raise _create_dependence_error(op, "treats the rows differently")
        for result in function.body.terminator.operands:
            if (result_rows := self.rows.get(result)) and result.shape[
                result_rows.axis
            ] != size * result_rows.run_length:
                raise _create_dependence_error(function, "interleaves the rows in an output")

    def _propagate_block(self, block: Block) -> None:
        for op in block:
            if op.name == "tk.write_state":
                raise _create_dependence_error(op, "carries state from one call to the next")
            if op.name in CONTROL_FLOW:
                self._propagate_control_flow(op)
            elif op is not block.last and any(operand in self.rows for operand in op.operands):
                self._propagate_op(op)

    def _propagate_op(self, op: Operation) -> None:
        if op.name == "stablehlo.optimization_barrier":
            for position, result in enumerate(op.results):
                self._merge_operands([(op, position)], [result])
            return
        first = next(position for position, operand in enumerate(op.operands) if operand in self.rows)
        rows = self.rows[op.operands[first]]
        if op.name == "stablehlo.reshape":
            if (moved := reshape_batch_axis(rows, self.size, op.operands[0].shape, op.result.shape)) is None:
                raise _create_dependence_error(op, "spreads the rows over several axes")
            self.rows[op.result] = moved
            return
        if (axes := get_axis_labels(op)) is None or (label := axes[first][rows.axis]) is None:
            raise _create_dependence_error(op, "may mix the rows")
        for position, (value, value_labels) in enumerate(zip(op.operands + op.results, axes, strict=True)):
            expected = rows._replace(axis=value_labels.index(label)) if label in value_labels else None
            if position >= len(op.operands) and expected:
                self.rows[value] = expected
            elif position >= len(op.operands) or self.rows.get(value, expected) != expected:
                raise _create_dependence_error(op, "combines each row with the others")
            elif expected:
                self._aligned_operands[op, position] = expected

    def _propagate_control_flow(self, op: Operation) -> None:
        """Propagates through control flow until the set of batched values reaches a fixed point."""
        is_loop, previous_count = op.name == "stablehlo.while", -1
        sources = [op, op.regions[1].block.terminator] if is_loop else [r.block.terminator for r in op.regions]
        while previous_count < len(self.rows):
            previous_count = len(self.rows)
            for position, result in enumerate(op.results):
                arguments = [region.block.arguments[position] for region in op.regions if is_loop]
                self._merge_operands([(source, position) for source in sources], [result, *arguments])
            for region in op.regions:
                self._propagate_block(region.block)

    def _merge_operands(self, uses: Sequence[tuple[Operation, int]], values: Sequence[Value]) -> None:
        """Merges the batch axes of the operands in `uses` into `values`, as a phi node does."""
        candidates = {self.rows[op.operands[position]] for op, position in uses if op.operands[position] in self.rows}
        if len(candidates) > 1:
            raise _create_dependence_error(uses[0][0], "moves the rows to another axis")
        for rows in candidates:
            self.rows.update(dict.fromkeys(values, rows))
            self._aligned_operands.update(dict.fromkeys(uses, rows))

    def resize(self, size: int) -> None:
        def resize_shape(shape: Shape, axis: int) -> Shape:
            return (*shape[:axis], shape[axis] // self.size * size, *shape[axis + 1 :])

        for (op, position), rows in self._aligned_operands.items():
            if (operand := op.operands[position]) not in self.rows:
                with insert_before(op):
                    sliced_operand = _slice_prefix(operand, resize_shape(operand.shape, rows.axis))
                op.set_operands([*op.operands[:position], sliced_operand, *op.operands[position + 1 :]])
            if position == 0:
                resize_attributes(op, operand.shape, resize_shape(operand.shape, rows.axis))
        for value, rows in self.rows.items():
            value.type = Tensor(resize_shape(value.shape, rows.axis), value.element)
        func.update_type(self.function)


def loop_over_batch_tiles(function: Operation, ops: Sequence[Operation], size: int, tile_size: int) -> None:
    """Runs the function's leading `ops` on `tile_size` of its `size` rows at a time, if the rows are independent."""
    inside, arguments = {inner for op in ops for inner in op.walk()}, function.body.arguments
    live_outs = [x for op in ops for x in op.results if x.constant is None and not inside.issuperset(x.users)]

    def clone_ops(*inputs: Value) -> list[Value]:
        copies = dict(zip(arguments, inputs, strict=True))
        for op in ops:
            insert_op(op.clone(copies))
        return [copies[x] for x in live_outs]

    tile_function = func.define_function(func.create_module(), "tile", [x.type for x in arguments], clone_ops)
    try:
        (batch := Batch(tile_function, size)).resize(tile_size)
    except UnsupportedError:
        return
    results = tile_function.body.terminator.operands
    tiled = [position for position, result in enumerate(results) if result in batch.rows]

    def build_iteration(index: Value, *destinations: Value) -> list[Value]:
        def get_tile(x: Value) -> Tile:
            axis, spans = batch.rows[x].axis, list(map(Span, x.shape))
            spans[axis] = Span(x.shape[axis], index, size // tile_size, x.shape[axis])
            return tuple(spans)

        pairs = zip(arguments, tile_function.body.arguments, strict=True)
        updates = inline_block(
            tile_function.body, [extract_tile(x, get_tile(y), ops[0]) if y in batch.rows else x for x, y in pairs]
        )
        return [insert_tile(x, updates[n], get_tile(results[n])) for x, n in zip(destinations, tiled, strict=True)]

    with insert_before(ops[0]):
        outputs = hlo.counted_loop(size // tile_size, [hlo.full_like(live_outs[n], 0) for n in tiled], build_iteration)
    for position, output in zip(tiled, outputs, strict=True):
        live_outs[position].replace_uses(output)


def _slice_prefix(value: Value, shape: Shape) -> Value:
    if value.constant is not None:
        return hlo.constant(value.constant[tuple(map(slice, shape))])
    return hlo.slice(value, [0] * value.rank, shape)


def _is_invariant_along(value: Value, axis: int) -> bool:
    """Whether the unbatched `value` is invariant along `axis`."""
    pending, seen = [(value, axis)], set()
    while pending:
        value, axis = key = pending.pop()
        if key in seen:
            continue
        seen.add(key)
        if value.constant is not None:
            compacted = compact_array(value.constant)
            if (
                compacted.size
                and compacted.take([0], axis).repeat(compacted.shape[axis], axis).tobytes() != compacted.tobytes()
            ):
                return False
        elif iota := value.get_defining_op("stablehlo.iota"):
            if iota["iota_dimension"] == axis:
                return False
        elif (op := value.op) is None or (axes := get_axis_labels(op)) is None:
            return False
        else:
            label = axes[len(op.operands) + op.results.index(value)][axis]
            sources = [
                (x, value_labels.index(label))
                for x, value_labels in zip(op.operands, axes, strict=False)
                if label in value_labels
            ]
            if label is None or not (sources or op.name == "stablehlo.broadcast_in_dim"):
                return False
            pending += sources
    return True


def _create_dependence_error(op: Operation, reason: str) -> UnsupportedError:
    return UnsupportedError(f"replicas need independent rows, but {op.name} at {op.location} {reason}")

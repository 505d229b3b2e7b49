"""Computing only as much of a long axis as is in use.

The ops that lead to a `tk.prefix`, and keep its rows apart, move into a loop that takes a few rows at a time and stops
after the last one in use. So a short sequence costs little in a library that has room for a long one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import get_window_axes
from tensorkiln.ir import Operation, Value, build_value, compact_array, insert_before
from tensorkiln.ir.types import Shape
from tensorkiln.rewrite import erase_dead_code
from tensorkiln.transforms.stablehlo.axes import CONVOLUTIONS, DOTS
from tensorkiln.transforms.tiling.dimension_mapping import BatchAxis, get_axis_labels, reshape_batch_axis
from tensorkiln.transforms.tiling.producers import compute_input_size
from tensorkiln.transforms.tiling.tiles import clone_on_tiles

FEWEST_ROWS = 12  # of a matrix product in one turn: whole tiles on every target, and few to waste in the last turn
FEWEST_OVERLAPPING = 8  # rows of the prefix, where each turn also reads some of the next one's
MAX_TRIP_COUNT = 48
WORTH_A_LOOP = 4 << 10  # bytes
NO_WORK = {"tk.prefix", "stablehlo.reshape"}
VIEWS = {*NO_WORK, "stablehlo.transpose", "stablehlo.slice", "stablehlo.broadcast_in_dim"}
NEED_MEMORY = {"func.return", "stablehlo.gather", "stablehlo.while"}


class Need(NamedTuple):
    """A value has `total` rows. For n rows of the prefix from row i on, `(n - 1) * stride + span` of them are needed,
    from row `i * stride` on."""

    rows: BatchAxis
    total: int
    stride: int = 1
    span: int = 1

    def taken(self, size: int) -> int:
        return (size - 1) * self.stride + self.span

    def shape(self, x: Value, size: int) -> Shape:
        axis = self.rows.axis
        return (*x.shape[:axis], x.shape[axis] // self.total * self.taken(size), *x.shape[axis + 1 :])


# Ops, from the last to the first, with what is needed of the result and then of each operand. None is all of it.
Chain = dict[Operation, Sequence[Need | None]]


def loop_over_prefixes(module: Operation) -> None:
    for op in reversed([op for op in module.walk() if op.name == "tk.prefix"]):
        if op.block is not None:
            chain = _chain(op) if op.result.size else {}
            with insert_before(op):
                op.replace([_loop(op, chain) if _is_worthwhile(op, chain) else op.operands[0]])
            for link in chain:
                if link.block is not None and link.is_dead:
                    link.erase()
    erase_dead_code(module)


def _chain(prefix: Operation) -> Chain:
    """An op that has a user outside the chain stays outside too, unless it only repeats a smaller value."""
    chain: Chain = {}
    needs: dict[Value, set[Need | None]] = {
        prefix.result: {Need(BatchAxis(prefix["axis"]), prefix.result.shape[prefix["axis"]])}
    }
    op: Operation | None = prefix
    while op is not None and needs:
        if len(op.results) == 1 and len(asked := needs.pop(op.result, ())) == 1 and (need := next(iter(asked))):
            is_own = op is prefix or op.name == "stablehlo.broadcast_in_dim" or chain.keys() >= op.result.users.keys()
            if is_own and (requested := _operand_needs(op, need)):
                chain[op] = need, *requested
                for operand, its in zip(op.operands, requested, strict=True):
                    needs.setdefault(operand, set()).add(its)
        op = op.previous
    return chain


def _operand_needs(op: Operation, need: Need) -> Sequence[Need | None] | None:
    if op.name == "tk.prefix":
        return need, None
    if op.name == "stablehlo.reshape":
        rows = reshape_batch_axis(need.rows, need.total, op.result.shape, op.operands[0].shape)
        return rows and [need._replace(rows=rows)]
    if (axes := get_axis_labels(op)) is None:
        return None
    *operands, result = axes
    if (label := result[need.rows.axis]) is None:
        return _window_needs(op, need)
    return [need._replace(rows=need.rows._replace(axis=own.index(label))) if label in own else None for own in operands]


def _window_needs(op: Operation, need: Need) -> Sequence[Need | None] | None:
    """Convolutions have their channels last."""
    axis, is_convolution = need.rows.axis, op.name in CONVOLUTIONS
    if not (0 < axis < op.result.rank - 1 if is_convolution else op.name == "stablehlo.reduce_window"):
        return None
    window = get_window_axes(op)[axis - is_convolution]
    if window.low or window.high or window.base_dilation > 1 or window.output_size != need.total:
        return None
    span = compute_input_size(window, need.span)
    return Need(need.rows, window.extent, need.stride * window.stride, span), None


def _is_worthwhile(prefix: Operation, chain: Chain) -> bool:
    if any(op.name in (*DOTS, *CONVOLUTIONS) for op in chain):
        return True
    is_stored = any(user.name in NEED_MEMORY for user in prefix.result.users)
    is_filled = is_stored and any(op.operands[0].constant is not None for op in chain)
    is_work = is_filled or any(op.name not in (NO_WORK if is_stored else VIEWS) for op in chain)
    return is_work and max(x.size * x.scalar.size for op in chain for x in (op.operands[0], op.result)) > WORTH_A_LOOP


def _choose_rows_per_iteration(chain: Chain, count: int) -> int:
    products = [op.result.size // op.result.shape[-1] // count for op in chain if op.name in (*DOTS, *CONVOLUTIONS)]
    fewest = -(-FEWEST_ROWS // max(1, min(products, default=1)))
    if any(need and need.span > need.stride for needs in chain.values() for need in needs):
        fewest = max(fewest, FEWEST_OVERLAPPING)
    return min(count, fewest * -(-count // (fewest * MAX_TRIP_COUNT)))


def _loop(prefix: Operation, chain: Chain) -> Value:
    axis, count = prefix["axis"], prefix.result.shape[prefix["axis"]]
    size = _choose_rows_per_iteration(chain, count)

    def step(first: Value, padded_value: Value) -> list[Value]:
        start, pieces = hlo.minimum(first, count - size), dict[tuple[Value, Need], Value]()

        def piece(x: Value, need: Need | None) -> Value:
            return x if need is None else pieces.get((x, need)) or _cut(x, need, start, size)

        for op, (need, *requested) in reversed(chain.items()):
            assert need
            pieces[op.result, need] = _on_pieces(
                op, list(map(piece, op.operands, requested)), need.shape(op.result, size)
            )
        starts: list[Value | int] = [start if each == axis else 0 for each in range(padded_value.rank)]
        return [first + size, hlo.dynamic_update_slice(padded_value, piece(prefix.result, chain[prefix][0]), starts)]

    end = hlo.minimum(prefix.operands[1], count)
    carried = [hlo.full_like(end, 0), build_value("tk.uninitialized", type=prefix.result.type)]
    return hlo.while_loop(carried, lambda first, _: first < end, step)[1]


def _cut(x: Value, need: Need, start: Value, size: int) -> Value:
    if x.constant is not None and compact_array(x.constant).shape[need.rows.axis] == 1:
        return hlo.constant(compact_array(x.constant), None, need.shape(x, size))
    (axis, run), total = need.rows, need.total
    split = (*x.shape[:axis], x.shape[axis] // (total * run), total, run, *x.shape[axis + 1 :])
    starts: list[Value | int] = [start * need.stride if each == axis + 1 else 0 for each in range(len(split))]
    sizes = (*split[: axis + 1], need.taken(size), *split[axis + 2 :])
    return hlo.reshape(hlo.dynamic_slice(hlo.reshape(x, split), starts, sizes), need.shape(x, size))


def _on_pieces(op: Operation, operands: Sequence[Value], shape: Shape) -> Value:
    return operands[0] if op.name == "tk.prefix" else clone_on_tiles(op, operands, shape).result

"""Selects the generator for the root op of a fusion, and the layouts that it requests for the operands."""

from collections.abc import Callable
from dataclasses import replace

from tensorkiln.backends.cpu.generators.contraction import Contraction, get_group_size, get_reduction_axes
from tensorkiln.backends.cpu.generators.reduce import Reduction, get_combiner
from tensorkiln.backends.cpu.generators.transform import Transform
from tensorkiln.backends.cpu.generators.window import Window, find_pooled_axis, get_image_geometry, is_depthwise
from tensorkiln.backends.cpu.targets import CpuTarget
from tensorkiln.codegen.fusion.group import AnchorOp, skip_reshapes
from tensorkiln.codegen.fusion.planner import Planner
from tensorkiln.codegen.layout import Axis, Layout, compute_suffix_products, is_divisibility_chain
from tensorkiln.codegen.memory import View
from tensorkiln.dialects.stablehlo.shapes import get_window_axes
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import Shape
from tensorkiln.loader.abi import ALIGNMENT

ANCHOR_TYPES: dict[str, type[Contraction | Reduction | Transform | Window]] = {
    Contraction.generator: Contraction,
    Reduction.generator: Reduction,
    Transform.generator: Transform,
    Window.generator: Window,
}


def create_anchor(planner: Planner, target: CpuTarget, op: Operation) -> AnchorOp | None:
    return _ANCHOR_FUNCTIONS[op.name](planner, target, op) if op.name in _ANCHOR_FUNCTIONS else None


def _request_row_major_view(planner: Planner, x: Value, shape: Shape) -> View:
    """Returns a view with one stride per axis of `shape`, whose last axis is contiguous."""

    def accepts_view(view: View) -> bool:
        strides = view.layout.get_strides(shape)
        return strides is not None and (strides[-1] == 1 or shape[-1] == 1)

    return planner.request_view(x, accepts_view)


def _accept_lhs(op: Operation, view: View) -> bool:
    """Whether a contraction can load `view` in groups along the reduction dimension. The last group may overread, if
    the buffer allows it and the weights are constant, since those are padded with zeros."""
    if (reduction_axes := get_reduction_axes(op, view)) is None:
        return False
    group, innermost = (
        get_group_size(view.element, op.result.scalar),
        reduction_axes[-1] if reduction_axes else Axis(1, 1),
    )
    if group == 1 or (innermost.stride == 1 and innermost.extent % group == 0):
        return True
    if can_overread := view.buffer.kind in ("alloc", "constant") and op.operands[1].constant is not None:
        view.buffer.mark_overread()
    return can_overread and innermost.stride == 1


def _request_dot_rhs(planner: Planner, op: Operation) -> View | None:
    """The elements of a group along the reduction dimension must be adjacent."""
    rhs = op.operands[1]
    if rhs.constant is not None:
        return None
    if (group := get_group_size(rhs.scalar, op.result.scalar)) == 1:
        return _request_row_major_view(planner, rhs, rhs.shape)
    batch_count, reduction_size, columns = rhs.shape
    layout = Layout.from_axes(
        [Axis(batch_count * reduction_size // group, columns * group), Axis(group, 1), Axis(columns, group)]
    )
    planner.materialize_into(rhs, view := replace(View.create_dense(rhs.size, rhs.scalar), layout=layout))
    return view


def _stagger_planes(planner: Planner, x: Value, plane_count: int) -> None:
    """Winograd's transforms access all planes at once. An odd number of cache lines apart, none evicts another."""
    size, line = x.size // plane_count, ALIGNMENT // x.scalar.size
    stride = (-(-size // line) | 1) * line
    layout = Layout.from_axes([Axis(plane_count, stride), Axis(size, 1)])
    planner.materialize_into(x, replace(View.create_dense(plane_count * stride, x.scalar), layout=layout))


def _match_transposed_result(x: Value, op_name: str) -> Value | None:
    """Returns the result of an op named `op_name` that `x` is the transpose of."""
    transpose = skip_reshapes(x).get_defining_op("stablehlo.transpose")
    return y if transpose and (y := skip_reshapes(transpose.operands[0])).get_defining_op(op_name) else None


def _create_dot(planner: Planner, target: CpuTarget, op: Operation) -> AnchorOp:
    lhs = op.operands[0]
    if _match_transposed_result(lhs, "tk.transform"):
        _stagger_planes(planner, lhs, lhs.shape[0])
    view = planner.request_view(lhs, lambda view: _accept_lhs(op, view))
    return Contraction.from_op(target, op, view, _request_dot_rhs(planner, op))


def _create_convolution(planner: Planner, target: CpuTarget, op: Operation) -> AnchorOp:
    x, kernel = op.operands
    view = _request_row_major_view(planner, x, x.shape)
    if is_depthwise(op):
        return Window.from_op(target, op, view)
    if not _accept_lhs(op, view):
        view = planner.materialize_dense(x)
        view.buffer.mark_overread()
    return Contraction.from_op(
        target, op, view, planner.request_dense_view(kernel) if kernel.constant is None else None
    )


def _create_pool(planner: Planner, target: CpuTarget, op: Operation) -> AnchorOp | None:
    axes = get_window_axes(op)
    if find_pooled_axis(op) is None or not axes or any(axis.low or axis.high for axis in axes):
        return None
    return Window.from_op(target, op, _request_row_major_view(planner, op.operands[0], get_image_geometry(op)[0]))


def _create_reduction(planner: Planner, target: CpuTarget, op: Operation) -> AnchorOp | None:
    if (combiner := get_combiner(op)) is None:
        return None
    suffix_products = Reduction.get_operand_suffix_products(op)
    return Reduction(
        op,
        combiner,
        planner.request_prologue(
            op.operands[0], lambda prologue_products: is_divisibility_chain(suffix_products | prologue_products)
        ),
    )


def _create_transform(planner: Planner, target: CpuTarget, op: Operation) -> AnchorOp:
    x = op.operands[0]
    if products := _match_transposed_result(x, "stablehlo.dot_general"):
        _stagger_planes(planner, products, products.shape[0])
    view = planner.request_view(
        x, lambda view: is_divisibility_chain(view.layout.suffix_products | compute_suffix_products(x.shape))
    )
    images = [planner.request_strided_view(image) for image in op.operands[1:2]]
    return Transform(op, view, target.get_lane_count(op.result.scalar), *images)


_ANCHOR_FUNCTIONS: dict[str, Callable[[Planner, CpuTarget, Operation], AnchorOp | None]] = {
    "stablehlo.dot_general": _create_dot,
    "tk.quantized_dot": _create_dot,
    "stablehlo.convolution": _create_convolution,
    "tk.quantized_convolution": _create_convolution,
    "tk.sparse_convolution": _create_convolution,
    "stablehlo.reduce_window": _create_pool,
    "stablehlo.reduce": _create_reduction,
    "tk.transform": _create_transform,
    "tk.guarded_transform": _create_transform,
}

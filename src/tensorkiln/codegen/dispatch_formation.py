"""The pass that lowers StableHLO functions to entry points of dispatches."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from tensorkiln.codegen.backend import Backend
from tensorkiln.codegen.fusion import movement
from tensorkiln.codegen.fusion.group import is_elementwise, skip_reshapes
from tensorkiln.codegen.fusion.outlining import create_step, outline_op
from tensorkiln.codegen.fusion.planner import ASSEMBLING_OPS, Planner
from tensorkiln.codegen.layout import Layout
from tensorkiln.codegen.memory import Buffer, Start, View, get_steps
from tensorkiln.dialects import dispatch, func
from tensorkiln.ir import Block, Location, Operation, Value, fuse_locations
from tensorkiln.ir.types import I32, Shape, get_scalar_type


def form_dispatches(module: Operation, backend: Backend) -> None:
    """Replaces everything but the state declarations. State must have been promoted to values."""
    state = {
        op["name"]: View.create_dense(
            op["initial"].size, get_scalar_type(op["initial"].dtype), "state", name=op["name"]
        )
        for op in module.body
        if op.name == "tk.state"
    }
    entries = [_form_entry(function, backend, state) for function in func.get_entry_points(module).values()]
    for op in module.body:
        if op.name != "tk.state":
            op.erase()
    for entry in entries:
        module.body.insert(entry)


def _form_entry(function: Operation, backend: Backend, declared_state: Mapping[str, View]) -> Operation:
    body = function.body
    state = {name: replace(view, buffer=Buffer(view.buffer.op.clone({}))) for name, view in declared_state.items()}
    views = {x: View.create_dense(x.size, x.scalar, "input", index=index) for index, x in enumerate(body.arguments)}
    views |= {op.result: state[op["name"]] for op in body if op.name == "tk.read_state"}
    planner = _BlockPlanner(body, backend, views)
    for index, result in enumerate(body.terminator.operands):
        planner.materialize_into(result, View.create_dense(result.size, result.scalar, "output", index=index))
    writes = [op for op in body if op.name == "tk.write_state"]
    _add_parallel_copy(planner, [op.operands[0] for op in writes], [state[op["name"]] for op in writes], function)
    _declare_buffers(block := planner.build_block())
    attributes = {"sym_name": function["sym_name"], "input_count": len(body.arguments)}
    return create_step("entry", (), function.location, [block], **attributes)


def _declare_buffers(block: Block, outer_buffers: Collection[Buffer] | None = None) -> None:
    """Inserts the undeclared buffers at the start of `block`. With `outer_buffers`, only its local temporaries."""
    first = block.first
    for view in [op for op in block.walk() if op.name == "dispatch.view"]:
        buffer = View.from_value(view.result).buffer
        if buffer.op.block is None and (
            outer_buffers is None or (buffer.kind == "alloc" and buffer not in outer_buffers)
        ):
            block.insert(buffer.op, first)


class _BlockPlanner(Planner):
    """A planner initialized with every op of `block` except the terminator."""

    def __init__(self, block: Block, backend: Backend, views: Mapping[Value, View]) -> None:
        super().__init__(dict(views))
        self.backend = backend
        for op in block:
            if op is block.last or op.name in _OPS_WITHOUT_STEP:
                continue
            if is_elementwise(op) or movement.is_view(op) or op.name in ASSEMBLING_OPS:
                self.defer_op(op)
            elif anchor := backend.create_anchor(self, op):
                self.add_anchor(anchor)
            else:
                _PLAN_FUNCTIONS.get(op.name, _plan_unfused_op)(self, op)


def _add_parallel_copy(planner: Planner, values: Sequence[Value], destinations: Sequence[View], op: Operation) -> None:
    """Emits a parallel copy: a value stored in one of `destinations` is first copied to a temporary."""
    overwritten = {destination.buffer for destination in destinations}
    moves = [(planner.get_view(x), view) for x, view in zip(values, destinations, strict=True) if x.size]
    copies = []
    for source, destination in moves:
        if source != destination:
            if overwritten.intersection(source.buffers):
                planner.add_copy(source, source := View.create_dense(source.layout.size, source.element), op.location)
            copies.append((source, destination))
    for source, destination in copies:
        planner.add_copy(source, destination, op.location)


def _create_temporaries(values: Sequence[Value]) -> list[View]:
    return [View.create_dense(value.size, value.scalar) for value in values]


def _add_step_with_results(planner: Planner, op: Operation, views: Sequence[View], step: Operation) -> None:
    time = planner.add_step(step)
    for result, view in zip(op.results, views, strict=True):
        planner.set_view(result, view, time)


def _get_captured_values(op: Operation) -> dict[Value, None]:
    return dict.fromkeys(map(skip_reshapes, (*op.operands, *op.get_captures())))


def _materialize_captured_values(planner: Planner, op: Operation) -> None:
    """Materializes each value that the regions index into in the required layout once, not in each iteration."""
    for value in (captured := _get_captured_values(op)):
        planner.get_view(value)
    for nested in op.walk():
        if nested.name in _INDEXED_VIEW_REQUESTS and (x := skip_reshapes(nested.operands[0])) in captured:
            view = _INDEXED_VIEW_REQUESTS[nested.name](planner, nested.operands[0])
            if view != planner.get_view(x):
                planner.set_view(x, view)


def _plan_while(planner: _BlockPlanner, op: Operation) -> None:
    _materialize_captured_values(planner, op)
    carried, blocks = _create_temporaries(op.operands), [region.block for region in op.regions]
    initial_copies = [(planner.get_view(x), view) for x, view in zip(op.operands, carried, strict=True) if x.size]
    for source, destination in initial_copies:
        planner.add_copy(source, destination, op.location)
    for block in blocks:
        planner.views.update(zip(block.arguments, carried, strict=True))
    condition, body = (_BlockPlanner(block, planner.backend, planner.views) for block in blocks)
    condition.add_condition(blocks[0].terminator.operands[0], op.location)
    _add_parallel_copy(body, blocks[1].terminator.operands, carried, op)
    loop = create_step("while", (), op.location, [condition.build_block(), body.build_block()])
    _add_step_with_results(planner, op, carried, loop)


def _plan_branch(planner: _BlockPlanner, op: Operation) -> None:
    _materialize_captured_values(planner, op)
    selector, results, blocks = planner.get_view(op.operands[0]), _create_temporaries(op.results), []
    for region in op.regions:
        branch = _BlockPlanner(region.block, planner.backend, planner.views)
        for value, destination in zip(region.block.terminator.operands, results, strict=True):
            branch.materialize_into(value, destination)
        blocks.append(branch.build_block())
    if op.name == "stablehlo.if":
        blocks.reverse()  # false selects region 0
    _add_step_with_results(planner, op, results, create_step("switch", [selector], op.location, blocks))


def _plan_spatial_tiles(planner: _BlockPlanner, op: Operation) -> None:
    _materialize_captured_values(planner, op)
    (tile,), shape, counts, outer_views = (
        op.body.terminator.operands,
        op.result.shape,
        op["counts"],
        dict(planner.views),
    )

    def create_writer(destination: View) -> Operation | None:
        strides = destination.layout.get_strides(shape)
        layout = destination.layout.slice_axes(shape, list(map(range, tile.shape)))
        if strides is None or layout is None:
            return None
        indices = [View.create_dense(1, I32, "tile_index", axis=axis) for axis in range(len(counts))]
        axes = zip(indices, counts, tile.shape, strides, strict=False)
        starts = [Start(index, count - 1, size * stride) for index, count, size, stride in axes if count > 1]
        body = _BlockPlanner(op.body, planner.backend, outer_views | dict(zip(op.body.arguments, indices, strict=True)))
        body.materialize_into(tile, replace(destination, layout=layout, starts=(*destination.starts, *starts)))
        steps = get_steps(block := body.build_block())
        if any(step.name not in dispatch.DISPATCHES for step in steps):
            raise op.make_unsupported_error("control flow within a spatial tile")
        captured = [outer_views[x] for x in _get_captured_values(op)]
        views = [*(view for view in captured if view.buffer.array is None or view.starts), destination]
        _declare_buffers(block, {buffer for view in views for buffer in view.buffers})
        for index in reversed(indices):
            block.insert(index.buffer.op, block.first)
        location = fuse_locations(step.location for step in steps if step.name == "dispatch.run")
        return create_step("tiles", views, location, [block], counts=counts)

    planner.defer_materialization(op.result, create_writer)


def _slice_view(planner: Planner, view: View, shape: Shape, sizes: Shape, start_indices: Sequence[Value]) -> View:
    strides, layout = view.layout.get_strides(shape), view.layout.slice_axes(shape, [range(size) for size in sizes])
    assert strides is not None and layout is not None
    axes = zip(start_indices, shape, sizes, strides, strict=True)
    starts = [Start(planner.get_view(x), extent - size, stride) for x, extent, size, stride in axes if extent > size]
    return replace(view, layout=layout, starts=(*view.starts, *starts))


def _plan_dynamic_slice(planner: Planner, op: Operation) -> None:
    x, *start_indices = op.operands
    view = planner.request_strided_view(x)
    planner.set_view(op.result, _slice_view(planner, view, x.shape, op.result.shape, start_indices))


def _create_writable_copy(planner: Planner, x: Value, location: Location) -> View:
    """Bufferization removes the copy if `x` is dead afterwards."""
    planner.add_copy(planner.get_view(x), view := View.create_dense(x.size, x.scalar), location)
    return view


def _plan_dynamic_update_slice(planner: Planner, op: Operation) -> None:
    x, update, *start_indices = op.operands
    update_view = planner.get_view(update)
    for start_index in start_indices:
        planner.get_view(start_index)
    view = _create_writable_copy(planner, x, op.location)
    planner.add_copy(update_view, _slice_view(planner, view, x.shape, update.shape, start_indices), op.location)
    planner.set_view(op.result, view)


def _plan_bitcast(planner: Planner, op: Operation) -> None:
    (x,), result = op.operands, op.result
    if min(x.scalar.bits, result.scalar.bits) < 8:
        raise op.make_unsupported_error(f"a bitcast from {x.scalar} to {result.scalar}, which packs or unpacks bits,")
    view = planner.request_view(x, lambda view: view.covers_buffer)
    planner.set_view(result, View(view.buffer, Layout.create_dense(result.size), result.scalar))


def _plan_unfused_op(planner: _BlockPlanner, op: Operation) -> None:
    """Plans a separate dispatch for `op`, on dense operands. A scatter updates a copy of its inputs."""
    if (generator := planner.backend.get_unfused_generator(op)) is None:
        raise op.make_unsupported_error("this op")
    updated_count = len(op.results) if op.name == "stablehlo.scatter" else 0
    operands = [planner.request_dense_view(x) for x in op.operands[updated_count:]]
    updated = [_create_writable_copy(planner, x, op.location) for x in op.operands[:updated_count]]
    results = updated or _create_temporaries(op.results)
    _add_step_with_results(planner, op, results, outline_op(op, generator, updated + operands, results))


def _plan_check(planner: Planner, op: Operation) -> None:
    planner.add_step(create_step("check", [planner.get_view(op.operands[0])], op.location, message=op["message"]))


def _plan_uninitialized(planner: Planner, op: Operation) -> None:
    views = _create_temporaries(op.results)
    _add_step_with_results(planner, op, views, create_step("reserve", views, op.location))


_INDEXED_VIEW_REQUESTS: dict[str, Callable[[Planner, Value], View]] = {
    "stablehlo.dynamic_slice": Planner.request_strided_view,
    "stablehlo.gather": Planner.request_dense_view,
}
_OPS_WITHOUT_STEP = {"stablehlo.constant", "stablehlo.reshape", "tk.read_state", "tk.write_state"}
_PLAN_FUNCTIONS: dict[str, Callable[[_BlockPlanner, Operation], None]] = {
    "stablehlo.while": _plan_while,
    "stablehlo.if": _plan_branch,
    "stablehlo.case": _plan_branch,
    "stablehlo.dynamic_slice": _plan_dynamic_slice,
    "stablehlo.dynamic_update_slice": _plan_dynamic_update_slice,
    "stablehlo.bitcast_convert": _plan_bitcast,
    "tk.spatial_tiles": _plan_spatial_tiles,
    "tk.check": _plan_check,
    "tk.uninitialized": _plan_uninitialized,
}

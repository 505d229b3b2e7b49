"""Fusion and layout assignment for one block.

The planner is lazy. An elementwise op is deferred until it has several users or one that needs memory, and then joins
the fusion of an operand if it can. A value is stored only when another kernel requests it, and then directly in that
kernel's layout: inside a concatenation, a padded image or an output. Data movement ops become views.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from tensorkiln.codegen.fusion import movement
from tensorkiln.codegen.fusion.group import AnchorOp, Fusion, is_elementwise, skip_reshapes
from tensorkiln.codegen.fusion.outlining import create_step, outline_fusion
from tensorkiln.codegen.layout import Layout
from tensorkiln.codegen.memory import View
from tensorkiln.ir import UNKNOWN, Block, Location, Operation, Value

MAX_FUSED_OPS = 96
MAX_DEFERRED_DEPTH = 24  # bounds recursion
ASSEMBLING_OPS = ("stablehlo.concatenate", "stablehlo.pad")


def _is_widening(op: Operation) -> bool:
    return op.name in ("stablehlo.convert", "tk.lookup") and op.result.scalar.size > op.operands[0].scalar.size


def _iterate_users(value: Value) -> Iterator[Operation]:
    for user in value.users:
        yield from _iterate_users(user.result) if user.name == "stablehlo.reshape" else (user,)


def _has_several_users(value: Value) -> bool:
    return len(set(_iterate_users(value))) > 1


def _append_with_views(block: Block, op: Operation) -> None:
    for operand in op.operands:
        if view := operand.get_defining_op("dispatch.view"):
            _append_with_views(block, view)
    block.insert(op)


class Planner:
    """Values from outside the block must be in `views`."""

    def __init__(self, views: dict[Value, View]) -> None:
        self.views = views
        self._clock = itertools.count(1)
        self._step_times: dict[Operation | Fusion, int] = {}
        self._ready_times: dict[Value, int] = {}  # when the last element of a value's view is written
        self._fusions: dict[Value, Fusion] = {}
        self._materializers: dict[Value, Callable[[View], Operation | None]] = {}
        self._deferred_depths: dict[Value, int] = {}  # the length of the chain of deferred ops that ends in each value

    def add_step(self, step: Operation | Fusion) -> int:
        """Schedules `step` after all others, and returns its time."""
        self._step_times[step] = next(self._clock)
        return self._step_times[step]

    def set_view(self, value: Value, view: View, ready_time: int | None = None) -> None:
        self.views[value], self._ready_times[value] = view, next(self._clock) if ready_time is None else ready_time

    def build_block(self) -> Block:
        """Returns the steps in order, with their views. Their buffers are not declared yet."""
        block = Block()
        for step in sorted(self._step_times, key=self._step_times.__getitem__):
            if isinstance(step, Operation):
                _append_with_views(block, step)
            elif step.outputs:
                _append_with_views(block, outline_fusion(step))
        return block

    # Adding ops.

    def add_anchor(self, anchor: AnchorOp) -> None:
        self._fusions[anchor.op.result] = fusion = Fusion(anchor.op.result.size, anchor)
        self.add_step(fusion)

    def defer_materialization(self, value: Value, create_writer: Callable[[View], Operation | None]) -> None:
        """Adds a value whose step depends on its destination. `create_writer` may reject a non-dense destination."""
        self._materializers[value] = create_writer

    def defer_op(self, op: Operation) -> None:
        """Adds an elementwise or data movement op."""
        value, first_operand = op.result, skip_reshapes(op.operands[0])
        if _is_widening(op) and self._is_unfused(first_operand):
            self._fuse_value(first_operand)  # a kernel should end at the narrowest type of a chain
        depth = 1 + max(self._deferred_depths.get(skip_reshapes(x), 0) for x in op.operands)
        self._deferred_depths[value] = depth
        if not is_elementwise(op):
            if depth > MAX_DEFERRED_DEPTH:
                self.get_view(value)
        elif depth > MAX_DEFERRED_DEPTH or (_has_several_users(value) and not self._is_cheap_to_recompute(op)):
            self._fuse_value(value)

    def _is_unfused(self, value: Value) -> bool:
        return value in self._deferred_depths and value.op is not None and is_elementwise(value.op)

    def _is_cheap_to_recompute(self, op: Operation) -> bool:
        """Matches a widening conversion, perhaps followed by the addition of a zero point."""
        x = skip_reshapes(op.operands[0])
        is_offset = op.name == "stablehlo.add" and op.operands[1].constant is not None and x in self._deferred_depths
        conversion = x.op if is_offset and x.op else op
        return conversion.name == "stablehlo.convert" and _is_widening(conversion)

    # Fusion.

    def _collect_expression(self, root: Value) -> tuple[dict[Operation, None], dict[Value, None]]:
        """Returns the deferred elementwise ops that compute `root`, in topological order, and their leaves."""
        ops, leaves = dict[Operation, None](), dict[Value, None]()

        def visit_value(value: Value) -> None:
            if value.op is None or not self._is_unfused(value):
                leaves[value] = None
            elif value.op not in ops:
                for operand in value.op.operands:
                    visit_value(skip_reshapes(operand))
                ops[value.op] = None

        visit_value(root)
        return ops, leaves

    def _fuse_value(self, value: Value) -> None:
        """Assigns a deferred elementwise value to a fusion."""
        ops, leaves = self._collect_expression(value)
        for leaf in leaves:
            if leaf not in self._fusions:
                self.get_view(leaf)
        if value in self._fusions:
            return
        target, merged_fusions = self._choose_fusion(ops, leaves) or (Fusion(value.size), [])
        for merged in merged_fusions:
            target.ops |= merged.ops
            target.inputs |= merged.inputs
            self._fusions |= {op.result: target for op in merged.ops if self._fusions.get(op.result) is merged}
            del self._step_times[merged]
        for leaf in leaves:
            if self._fusions.get(leaf) is not target and leaf not in target.inputs:
                target.inputs[leaf] = self.request_view(leaf, lambda view: target.supports_layouts([view.layout]))
        target.ops |= ops
        if not target.outputs:
            self.add_step(target)
        del self._deferred_depths[value]
        self._fusions[value] = target

    def _choose_fusion(
        self, ops: dict[Operation, None], leaves: dict[Value, None]
    ) -> tuple[Fusion, list[Fusion]] | None:
        """Returns the producer's fusion that `ops` can join, and the other producers that merge into it."""
        producers = list(dict.fromkeys(self._fusions[leaf] for leaf in leaves if leaf in self._fusions))
        producers.sort(key=lambda x: (not x.outputs, x.anchor is not None, self._step_times[x]), reverse=True)
        for target in producers:
            # A fusion without outputs has no readers yet, so it can still move or merge.
            merged_fusions = [x for x in producers if x is not target and not x.outputs and not x.anchor]
            if self._can_merge(target, merged_fusions, ops, leaves):
                return target, merged_fusions
        return None

    def _can_merge(
        self, target: Fusion, merged_fusions: list[Fusion], ops: dict[Operation, None], leaves: dict[Value, None]
    ) -> bool:
        if sum(len(fusion.ops) for fusion in (target, *merged_fusions)) + len(ops) > MAX_FUSED_OPS:
            return False
        inputs = [leaf for leaf in leaves if self._fusions.get(leaf) not in (target, *merged_fusions)]
        inputs += [leaf for merged in merged_fusions for leaf in merged.inputs]
        target_time = self._step_times[target]
        if target.outputs and any(self._get_ready_time(leaf) >= target_time for leaf in inputs):
            return False
        if target.outputs and any(self._step_times[merged] > target_time for merged in merged_fusions):
            return False
        layouts = [layout for merged in merged_fusions for layout in merged.layouts]
        return target.supports_layouts([*layouts, *(self.views[x].layout for x in inputs if x in self.views)])

    def _get_ready_time(self, value: Value) -> int:
        if value in self._fusions and value not in self.views:
            return self._step_times[self._fusions[value]]
        return self._ready_times.get(value, 0)

    def request_prologue(self, value: Value, accepts: Callable[[frozenset[int]], bool]) -> Fusion:
        """Returns the ops that compute an anchor's operand in its kernel. `accepts` tests their suffix products."""
        ops, leaves = self._collect_expression(skip_reshapes(value))
        fusion = Fusion(value.size, ops=ops)
        for leaf in leaves:
            fusion.inputs[leaf] = self.request_view(
                leaf, lambda view: accepts(fusion.suffix_products | view.layout.suffix_products)
            )
        return fusion

    # Layout assignment.

    def get_view(self, value: Value) -> View:
        """Returns a view of `value` in any layout, and materializes it if needed."""
        value = skip_reshapes(value)
        if value in self.views:
            return self.views[value]
        op = value.op
        assert op is not None
        if value.constant is not None:
            self.set_view(value, View.from_array(value.constant), 0)
        elif value in self._deferred_depths and movement.is_view(op):
            x, transform_layout = op.operands[0], movement.VIEWS[op.name]
            operand_view = self.get_view(x)
            ready_time = self._get_ready_time(skip_reshapes(x))
            if (layout := transform_layout(op, operand_view.layout, x.shape)) is None:
                operand_view, ready_time = self.materialize_dense(x), next(self._clock)
                layout = transform_layout(op, operand_view.layout, x.shape)
            assert layout is not None
            self.set_view(value, replace(operand_view, layout=layout), ready_time)
        else:
            self.materialize_dense(value)
        self._deferred_depths.pop(value, None)
        return self.views[value]

    def request_view(self, value: Value, accepts: Callable[[View], bool]) -> View:
        """Returns a view that `accepts` was called with. It must accept a dense one."""
        value = skip_reshapes(value)
        if not self._can_store_transposed(value) and accepts(view := self.get_view(value)):
            return view
        accepts(view := self.materialize_dense(value))
        return view

    def request_dense_view(self, value: Value) -> View:
        return self.request_view(value, lambda view: view.layout.is_dense)

    def request_strided_view(self, value: Value) -> View:
        """Returns a view with one stride for each axis of `value`."""
        return self.request_view(value, lambda view: view.layout.get_strides(value.shape) is not None)

    def materialize_dense(self, value: Value) -> View:
        """Returns a dense view of a new buffer that holds `value`."""
        self.materialize_into(value, view := View.create_dense(value.size, value.scalar))
        return view

    def _can_store_transposed(self, value: Value) -> bool:
        """Whether `value` transposes a result that has no other user, so that its producer can store it transposed."""
        op = value.get_defining_op("stablehlo.transpose")
        if op is None or value in self.views or _has_several_users(x := skip_reshapes(op.operands[0])):
            return False
        return x not in self.views and x.constant is None and x.op is not None and not movement.is_view(x.op)

    def materialize_into(self, value: Value, destination: View) -> int:
        """Plans that `value` is written to `destination`, and returns the time at which it is complete."""
        value = skip_reshapes(value)
        if not value.size:
            self.views.setdefault(value, destination)
            return 0
        if self._is_unfused(value):
            self._fuse_value(value)
        fusion, op, is_stored = self._fusions.get(value), value.op, value in self.views
        is_assembled = not is_stored and op and (op.name in ASSEMBLING_OPS or self._can_store_transposed(value))
        if fusion and fusion.supports_layouts([destination.layout]):
            fusion.outputs.append((value, destination))
            ready_time = self._step_times[fusion]
        elif value in self._materializers and not is_stored and (step := self._materializers[value](destination)):
            ready_time = self.add_step(step)
        elif is_assembled and op and (layouts := movement.get_operand_layouts(op, destination.layout)):
            ready_time = self._assemble_operands(op, destination, layouts)
        else:
            ready_time = self.add_copy(self.get_view(value), destination, op.location if op else UNKNOWN)
        if value not in self.views:
            self.set_view(value, destination, ready_time)
            self._deferred_depths.pop(value, None)
        return ready_time

    def _assemble_operands(self, op: Operation, destination: View, layouts: list[Layout]) -> int:
        parts = [(x, replace(destination, layout=layout)) for x, layout in zip(op.operands, layouts, strict=False)]
        if op.name != "stablehlo.pad":
            return max(self.materialize_into(x, view) for x, view in parts)
        ((x, interior),), padding_value = parts, self.get_view(op.operands[1])
        borders = [
            replace(destination, layout=layout) for layout in movement.get_padding_layouts(op, destination.layout)
        ]
        fill = create_step("fill", [padding_value, *borders], op.location)
        if any(op["interior_padding"]):
            source = self.get_view(x)
            self.add_step(fill)
            return self.add_copy(source, interior, op.location)
        return max(self.materialize_into(x, interior), self.add_step(fill))

    def add_copy(self, source: View, destination: View, location: Location) -> int:
        """Adds a copy that later decisions cannot move, and returns its time."""
        if not Fusion(source.layout.size).supports_layouts([source.layout, destination.layout]):
            self.add_copy(source, source := View.create_dense(source.layout.size, source.element), location)
        return self.add_step(create_step("copy", [source, destination], location))

    def add_condition(self, value: Value, location: Location) -> None:
        """Ends the first region of a loop. Nothing may be added after it."""
        self.add_step(create_step("condition", [self.get_view(value)], location))

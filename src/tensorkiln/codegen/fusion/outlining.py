"""Writing a fusion group as a `dispatch.run` op, and reading it back for a kernel generator."""

from collections.abc import Iterable, Sequence
from typing import Any

from tensorkiln.codegen.fusion.group import Fusion, is_elementwise, skip_reshapes
from tensorkiln.codegen.memory import View, get_views
from tensorkiln.ir import Block, Location, Operation, Region, Value, fuse_locations

MAP_GENERATOR = "map"  # for a dispatch without a root op


def create_step(
    kind: str, views: Iterable[View], location: Location, blocks: Iterable[Block] = (), **attributes: Any
) -> Operation:
    """Returns a `dispatch` op. Neither it nor its views are in a block yet."""
    operands = [view.to_value() for view in views]
    return Operation(f"dispatch.{kind}", operands, (), attributes, map(Region, blocks), location)


def outline_fusion(fusion: Fusion) -> Operation:
    outliner, anchor = _Outliner(), fusion.anchor
    mapping = {anchor.op.result: outliner.add_root(anchor.op, anchor.operands).result} if anchor else {}
    outliner.add_fusion(fusion, mapping)
    location = fuse_locations(op.location for op in (*([anchor.op] if anchor else []), *fusion.ops))
    outputs = [(mapping[value], view) for value, view in fusion.outputs]
    return outliner.create_dispatch(anchor.generator if anchor else MAP_GENERATOR, outputs, location)


def outline_op(op: Operation, generator: str, operands: Sequence[View], results: Sequence[View]) -> Operation:
    """Returns a dispatch of `op` alone."""
    outliner = _Outliner()
    outputs = list(zip(outliner.add_root(op, operands).results, results, strict=True))
    return outliner.create_dispatch(generator, outputs, op.location)


class _Outliner:
    """Clones ops into a region. Constants are cloned too, so that a generator can pack or fold them."""

    def __init__(self) -> None:
        self._block = Block()
        self._inputs: list[View] = []
        self._constants: dict[Value, Value] = {}

    def _add_input(self, value: Value, view: View | None) -> Value:
        if value.constant is not None and (view is None or view.buffer.array is not None):
            if value not in self._constants:
                assert value.op
                self._block.insert(value.op.clone(self._constants))
            return self._constants[value]
        if view is None:
            raise next(iter(value.users)).make_unsupported_error("a region that uses computed values from outside")
        self._inputs.append(view)
        self._block.arguments.append(argument := Value(value.type))
        return argument

    def _clone_op(self, op: Operation, operands: Iterable[Value]) -> Operation:
        """`operands` may differ in shape from the operands of `op`; reshapes are inserted where they do."""
        reshaped = []
        for original, operand in zip(op.operands, operands, strict=True):
            if operand.type != original.type:
                reshape = Operation("stablehlo.reshape", [operand], [original.type], location=op.location)
                operand = self._block.insert(reshape).result
            reshaped.append(operand)
        captured = {value: self._add_input(value, None) for value in op.get_captures()} if op.regions else {}
        regions = [region.clone(captured) for region in op.regions]
        types = [result.type for result in op.results]
        return self._block.insert(Operation(op.name, reshaped, types, dict(op.attributes), regions, op.location))

    def add_fusion(self, fusion: Fusion, mapping: dict[Value, Value]) -> None:
        mapping.update({value: self._add_input(value, view) for value, view in fusion.inputs.items()})
        for op in fusion.ops:
            mapping[op.result] = self._clone_op(op, [mapping[skip_reshapes(x)] for x in op.operands]).result

    def add_root(self, op: Operation, sources: Sequence[View | Fusion | None]) -> Operation:
        operands = []
        for operand, source in zip(map(skip_reshapes, op.operands), sources, strict=True):
            if isinstance(source, Fusion):
                self.add_fusion(source, mapping := dict[Value, Value]())
                operands.append(mapping[operand])
            else:
                operands.append(self._add_input(operand, source))
        return self._clone_op(op, operands)

    def create_dispatch(self, generator: str, outputs: Sequence[tuple[Value, View]], location: Location) -> Operation:
        self._block.insert(Operation("dispatch.yield", [value for value, _ in outputs]))
        views = [*self._inputs, *(view for _, view in outputs)]
        return create_step("run", views, location, [self._block], generator=generator)


class DispatchRegion:
    """The region of a `dispatch.run`: a prologue of elementwise ops, the root op if there is one, and an epilogue."""

    def __init__(self, dispatch: Operation) -> None:
        inputs, outputs = get_views(dispatch)
        *ops, terminator = dispatch.body
        self._views = dict(zip(dispatch.body.arguments, inputs, strict=True))
        self._constants = [op.result for op in ops if op.name == "stablehlo.constant"]
        self.ops = [op for op in ops if op.name not in ("stablehlo.constant", "stablehlo.reshape")]
        self.outputs = list(zip(terminator.operands, outputs, strict=True))
        self.root = next((op for op in self.ops if not is_elementwise(op)), None)
        root_end = self.ops.index(self.root) + 1 if self.root else 0
        self._leading_ops, self._epilogue_ops = self.ops[:root_end], self.ops[root_end:]

    def get_root(self) -> Operation:
        assert self.root
        return self.root

    def get_view(self, value: Value) -> View:
        """`value` is an argument or a constant of the region, perhaps reshaped."""
        if (value := skip_reshapes(value)) not in self._views:
            assert value.constant is not None
            self._views[value] = View.from_array(value.constant)
        return self._views[value]

    def get_prologue(self) -> Fusion:
        """Returns the ops that compute the root's first operand."""
        *ops, root = self._leading_ops
        used = {skip_reshapes(root.operands[0]), *_collect_operands(ops)}
        inputs = {value: self.get_view(value) for value in self._get_leaves() if value in used}
        return Fusion(root.operands[0].size, None, dict.fromkeys(ops), inputs)

    def get_epilogue(self) -> Fusion:
        """Returns the ops after the root. The caller adds the anchor."""
        used, leading = _collect_operands(self._epilogue_ops), _collect_operands(self._leading_ops)
        leaves = [x for x in self._get_leaves() if x in used or (x.op is None and x not in leading)]
        inputs = {value: self.get_view(value) for value in leaves}
        return Fusion(self.outputs[0][0].size, None, dict.fromkeys(self._epilogue_ops), inputs, self.outputs)

    def _get_leaves(self) -> list[Value]:
        return [*(value for value in self._views if value.op is None), *self._constants]


def _collect_operands(ops: Iterable[Operation]) -> set[Value]:
    return {skip_reshapes(operand) for op in ops for operand in op.operands}

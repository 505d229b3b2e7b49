"""Selects the kernel generator for each dispatch.

Each generator's `choose_schedule` defines the entries of its schedule. Any schedule may also have `parallel`, which
overrides the choice of whether threads share the kernel's tasks.
"""

from dataclasses import dataclass
from typing import Protocol

from tensorkiln.backends.cpu import irregular
from tensorkiln.backends.cpu.anchors import ANCHOR_TYPES, create_anchor
from tensorkiln.backends.cpu.generators.map import Fill, Map
from tensorkiln.backends.cpu.generators.spatial_tiles import emit_spatial_tiles
from tensorkiln.backends.cpu.kernel import MIN_PARALLEL_CYCLES, CpuKernel
from tensorkiln.backends.cpu.targets import CpuTarget
from tensorkiln.backends.cpu.targets.selection import load_selection_rules
from tensorkiln.codegen.backend import Schedule
from tensorkiln.codegen.fusion.group import AnchorOp, Fusion
from tensorkiln.codegen.fusion.outlining import MAP_GENERATOR, DispatchRegion
from tensorkiln.codegen.fusion.planner import Planner
from tensorkiln.codegen.memory import get_views
from tensorkiln.ir import Block, Operation, Value


class Generator(Protocol):
    def choose_schedule(self, target: CpuTarget, fusion: Fusion) -> Schedule: ...

    def emit_kernel(self, kernel: CpuKernel, fusion: Fusion, schedule: Schedule) -> None: ...


@dataclass(frozen=True, slots=True)
class CpuBackend:
    target: CpuTarget

    def create_anchor(self, planner: Planner, op: Operation) -> AnchorOp | None:
        return create_anchor(planner, self.target, op)

    def get_unfused_generator(self, op: Operation) -> str | None:
        name = op.name.removeprefix("stablehlo.")
        return name if name in irregular.GENERATORS else None

    def choose_schedule(self, op: Operation) -> Schedule:
        if (result := self._create_generator(op)) is None:
            return {}
        generator, fusion = result
        return generator.choose_schedule(self.target, fusion)

    def emit_kernel(self, body: Block, op: Operation) -> CpuKernel:
        self._emit_dispatch(kernel := CpuKernel(body, self.target), op)
        is_parallel = op["schedule"].get("parallel", kernel.estimate_cycles(op) > MIN_PARALLEL_CYCLES)
        kernel.is_parallel = is_parallel and kernel.task_count > 1
        return kernel

    def select_instructions(self, module: Operation) -> None:
        load_selection_rules(self.target).apply(module)

    def _create_generator(self, op: Operation) -> tuple[Generator, Fusion] | None:
        """Returns None for a dispatch whose loops have no parameters."""
        if op.name == "dispatch.run" and op["generator"] not in irregular.GENERATORS:
            region = DispatchRegion(op)
            fusion = region.get_epilogue()
            if op["generator"] == MAP_GENERATOR:
                return Map(), fusion
            fusion.anchor = anchor = ANCHOR_TYPES[op["generator"]].from_region(self.target, region)
            return anchor, fusion
        if op.name in ("dispatch.copy", "dispatch.fill"):
            (source,), destinations = get_views(op)
            value = Value(source.element)
            fusion = Fusion(source.layout.size, None, {}, {value: source}, [(value, view) for view in destinations])
            return Map() if op.name == "dispatch.copy" else Fill(), fusion
        return None

    def _emit_dispatch(self, kernel: CpuKernel, op: Operation) -> None:
        if result := self._create_generator(op):
            generator, fusion = result
            generator.emit_kernel(kernel, fusion, op["schedule"])
            kernel.operations += fusion.size * len(fusion.ops)
        elif op.name == "dispatch.run":
            irregular.emit_kernel(kernel, op)
        elif op.name == "dispatch.tiles":
            emit_spatial_tiles(kernel, op, self._emit_dispatch)
        else:
            kernel.sampled.update(view.buffer for view in get_views(op)[1])

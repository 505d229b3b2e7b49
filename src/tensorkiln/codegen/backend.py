"""What the target-independent passes need from a backend."""

from typing import Any, Protocol

from tensorkiln.codegen.fusion.group import AnchorOp
from tensorkiln.codegen.fusion.planner import Planner
from tensorkiln.codegen.kernel import Kernel
from tensorkiln.codegen.target import Target
from tensorkiln.dialects import dispatch
from tensorkiln.ir import Block, Operation

type Schedule = dict[str, Any]


class Backend(Protocol):
    @property
    def target(self) -> Target: ...

    def create_anchor(self, planner: Planner, op: Operation) -> AnchorOp | None:
        """Returns `op` as the root of a fusion, or None if unsupported. Requests its operands from `planner`."""

    def get_unfused_generator(self, op: Operation) -> str | None:
        """Returns the name of the generator that emits `op` unfused, with dense operands and results."""

    def choose_schedule(self, op: Operation) -> Schedule:
        """Returns the cost model's schedule for a dispatch."""

    def emit_kernel(self, body: Block, op: Operation) -> Kernel:
        """Fills `body`, the insertion block of a kernel function, with the code of a scheduled dispatch."""

    def select_instructions(self, module: Operation) -> None:
        """Rewrites the functions of the kernel dialect into the ops that the target has."""


def assign_schedules(module: Operation, backend: Backend) -> None:
    for op in module.walk():
        if op.name in dispatch.DISPATCHES:
            op.attributes["schedule"] = backend.choose_schedule(op) | (op["schedule"] or {})

"""Device descriptions for partitioning: supported ops, legalization and approximate throughput."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tensorkiln.dialects import func
from tensorkiln.ir import Operation, Trait
from tensorkiln.ir.types import C128, F64, Scalar
from tensorkiln.partition import xla_rules

DEVICE, INTERFACE, COST, REASON = "tac.device", "tac.interface_name", "tac.cost", "tac.reason"


@dataclass(frozen=True, slots=True)
class Device:
    """Times are in microseconds, and rates are per microsecond. They only have to rank the choices."""

    name: str
    call: float  # overhead per subgraph
    kernel: float  # overhead per unfused op
    float_multiplies: float
    integer_multiplies: float
    elements: float  # result elements of any other op
    latency: float = 0  # of one transfer to or from the host
    bandwidth: float = float("inf")  # bytes
    on_host: bool = False  # runs on the host's cores; rates are per core
    check_legality: Callable[[Operation], str | None] = lambda op: None  # why an op is illegal, or None
    legalize_function: Callable[[Operation], None] = lambda function: None  # rewrites into supported ops

    def check_nested_legality(self, op: Operation) -> str | None:
        """Returns why the device cannot run `op` or an op nested in it, or None if it can."""
        return next(filter(None, map(self.check_legality, op.walk())), None)

    def with_threads(self, threads: int) -> Device:
        rates = ("float_multiplies", "integer_multiplies", "elements") if self.on_host else ()
        return replace(self, **{rate: getattr(self, rate) * threads for rate in rates})


def _create_legality_check(*unsupported_types: Scalar) -> Callable[[Operation], str | None]:
    def check_legality(op: Operation) -> str | None:
        if reason := xla_rules.check_legality(op):
            return reason
        if missing := [value.scalar for value in op.operands + op.results if value.scalar in unsupported_types]:
            return f"the device lacks {missing[0]}"
        if "kernel_layout" in op.attributes and op.result.scalar.is_integer:
            return "the device lacks exact integer convolutions"
        return None

    return check_legality


# fmt: off
CPU = Device("CPU", 1, 0.05, 40e3, 70e3, 4e3, on_host=True)
XLA = {  # by jax's name for the platform
    "cpu": Device("XLA", 30, 1, 20e3, 1e3, 2e3, 20, 10e3, True, xla_rules.check_legality, xla_rules.legalize_function),
    "gpu": Device("XLA", 40, 4, 5e6, 2e5, 2e5, 20, 10e3, False, _create_legality_check(), xla_rules.legalize_function),
    "tpu": Device("XLA", 100, 2, 5e6, 2e5, 2e5, 50, 10e3, False, _create_legality_check(F64, C128),
            xla_rules.legalize_function),
}
# fmt: on
DEFAULT = XLA["gpu"]  # what the passes assume under `opt`


def is_placeable(op: Operation) -> bool:
    """False for terminators, and for constants, which are copied to their users' devices."""
    return not op.definition.traits & (Trait.CONSTANT | Trait.TERMINATOR)


def get_host_functions(module: Operation) -> list[Operation]:
    """Returns the entry points that call subgraphs, excluding the subgraphs themselves."""
    entries = func.get_entry_points(module).values()
    return [function for function in entries if INTERFACE not in function.attributes and function.regions[0].blocks]


def get_subgraph_calls(function: Operation) -> list[Operation]:
    return [op for op in function.body if op.name == "func.call" and INTERFACE in op.attributes]

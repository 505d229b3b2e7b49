"""Running a lowered module on the devices that `device` and `replicas` select."""

import contextlib
import importlib.util
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorkiln.compiler import pass_table
from tensorkiln.compiler.pass_manager import run_pipeline
from tensorkiln.dialects import func
from tensorkiln.errors import InputError
from tensorkiln.ir import Operation
from tensorkiln.ir.types import Array
from tensorkiln.loader.executable import slice_to_extents
from tensorkiln.loader.shared import SharedResources
from tensorkiln.partition import replicas as replication
from tensorkiln.partition import xla
from tensorkiln.partition.description import CPU, DEVICE, REASON, XLA, get_subgraph_calls, is_placeable
from tensorkiln.partition.execution import Partitioned, Runner

type Builder = Callable[[Operation], Runner]
DEVICES = ("cpu", "auto", "xla", *(f"xla:{platform}" for platform in XLA))


class Plan(NamedTuple):
    """If `devices` is empty, `module` is unchanged and runs entirely in generated code."""

    module: Operation
    devices: Sequence[Any] = ()  # one for each replica
    split: replication.Split | None = None
    reason: str = ""


def check_request(device: object, replicas: object) -> None:
    """Validates at load time, even for a model that is compiled only at its first call."""
    if device not in DEVICES:
        raise InputError(f"there is no device {device!r}; choose from {', '.join(DEVICES)}")
    if not isinstance(replicas, int) or replicas < 1:
        raise InputError(f"replicas must be a positive integer, not {replicas!r}")
    _get_xla_devices(str(device), replicas)


def _get_xla_devices(device: str, replicas: int) -> list[Any]:
    if replicas == 1 and (device == "cpu" or (device == "auto" and not importlib.util.find_spec("jax"))):
        return []
    available = xla.find_devices("cpu" if device == "cpu" else device.partition(":")[2] or None)
    if len(available) < replicas:
        hint = f"; set JAX_NUM_CPU_DEVICES={replicas} before jax starts" * (available[0].platform == "cpu")
        raise InputError(f"{replicas} replicas need {replicas} XLA devices, and there are {len(available)}{hint}")
    return available[:replicas]


def plan_placement(module: Operation, device: str, replicas: int, threads: int) -> Plan:
    if not (devices := _get_xla_devices(device, replicas)):
        return Plan(module, reason="jax is not installed" if device == "auto" else "it was requested")
    partitioned = module.clone({})
    split = replication.split_batch(_get_entry_point(partitioned), replicas) if replicas > 1 else None
    is_cost_based = device == "auto" and replicas == 1
    accelerator = XLA.get(devices[0].platform, XLA["gpu"]).with_threads(threads)
    run_pipeline(partitioned, pass_table.build_partition_pipeline(accelerator))
    if is_cost_based:
        run_pipeline(partitioned, pass_table.build_device_assignment_pipeline(accelerator, CPU.with_threads(threads)))
    if not split and all(call[DEVICE] == CPU.name for call in get_subgraph_calls(_get_entry_point(partitioned))):
        return Plan(
            module,
            reason=f"no part of it {'is faster' if is_cost_based else 'can run'} on {_format_device(devices[0])}",
        )
    return Plan(partitioned, devices[: split.replicas if split else 1], split)


def explain_placement(plan: Plan) -> list[dict[str, Any]]:
    """Returns each subgraph's device and op counts, and the reason for its assignment."""

    def describe_subgraph(function: Operation, device: str, reason: str) -> dict[str, Any]:
        ops = list(filter(is_placeable, function.body))
        reasons = dict.fromkeys(op[REASON] for op in ops if REASON in op.attributes)
        counts = Counter(op.name for op in ops).most_common()
        return {"device": device, "ops": dict(counts), "reason": reason or "; ".join(reasons) or "it was requested"}

    if not plan.devices:
        return [describe_subgraph(_get_entry_point(plan.module), "cpu", plan.reason)]
    functions, accelerators = func.get_functions(plan.module), ", ".join(map(_format_device, plan.devices))
    return [
        describe_subgraph(
            functions[call["callee"].name],
            "cpu" if call[DEVICE] == CPU.name else accelerators,
            call.attributes.get(REASON, ""),
        )
        for call in get_subgraph_calls(_get_entry_point(plan.module))
    ]


def assign_devices(module: Operation, device: str, replicas: int, shared: SharedResources, build: Builder) -> Runner:
    """The CPU subgraphs are compiled by `build`, and use the threads and state of `shared`."""
    partitioned, devices, split, _ = plan_placement(module, device, replicas, shared.threads)
    if not devices:
        return build(partitioned)
    main, functions = _get_entry_point(partitioned), func.get_functions(partitioned)
    called = {name: functions[name] for call in get_subgraph_calls(main) for name in [call["callee"].name]}
    on_host = {
        name: build(_extract_module(function)) for name, function in called.items() if function[DEVICE] == CPU.name
    }
    runners = [
        Partitioned(main, {name: on_host.get(name) or xla.XlaFunction(f, xla_device) for name, f in called.items()})
        for xla_device in devices
    ]
    run: Runner = replication.Replicated(split, runners) if split else runners[0]
    extents = main.attributes.get("tk.extents", ())
    has_state = any(op.name == "tk.state" for op in partitioned.body)

    def call(arrays: Sequence[Array]) -> list[Array]:
        with shared.partitioned_call_lock if has_state else contextlib.nullcontext():
            return slice_to_extents(list(run(arrays)), extents)

    return call


def _extract_module(function: Operation) -> Operation:
    module = func.create_module()
    for op in func.get_module(function).body:
        if op.name == "tk.state":
            module.body.insert(op.clone({}))
    copy = module.body.insert(function.clone({}))
    copy.attributes = {"sym_name": "main", "function_type": function["function_type"]}
    for op in copy.body:
        op.attributes = {name: value for name, value in op.attributes.items() if not name.startswith("tac.")}
    return module


def _get_entry_point(module: Operation) -> Operation:
    (function,) = func.get_entry_points(module).values()
    return function


def _format_device(device: Any) -> str:
    return f"xla:{device.platform}:{device.id}"

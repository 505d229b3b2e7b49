"""Timing each kernel of a model with the tracer."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorkiln.diagnostics import machine
from tensorkiln.loader import abi
from tensorkiln.loader.memory import Array, get_address

if TYPE_CHECKING:
    from tensorkiln.model import Model

MAX_EVENTS = 1 << 20
_MAX_CALLS, _WARMUP_CALLS = 200, 2


class Span(NamedTuple):
    """Times are in nanoseconds. `thread` is -1 for an entire launch, and a thread index for a parallel task."""

    start: int
    end: int
    launch: int
    thread: int


class Profile(NamedTuple):
    metadata: abi.LibraryMetadata
    weight_bytes: int
    calls: list[list[Span]]

    def compute_launch_times(self) -> dict[int, tuple[int, float]]:
        """Returns, per executed launch, its run count per call and the median over calls of its total seconds."""
        durations: list[dict[int, list[int]]] = [defaultdict(list) for _ in self.calls]
        for spans, by_launch in zip(self.calls, durations, strict=True):
            for span in spans:
                if span.thread < 0:
                    by_launch[span.launch].append(span.end - span.start)
        return {
            launch: (len(runs), statistics.median(sum(call[launch]) for call in durations) / 1e9)
            for launch, runs in list(durations[-1].items())
        }

    def build_timeline(self) -> dict[str, Any]:
        """The last call, in the Trace Event format that Perfetto opens."""
        spans, launches = self.calls[-1], self.metadata["launches"]
        origin = min((span.start for span in spans), default=0)
        live = np.zeros(len(launches) + 1, np.int64)
        for size, first, last in self.metadata["allocations"]:
            live[first : last + 1] += size
        events: list[dict[str, Any]] = []
        for thread in sorted({span.thread for span in spans}):
            name = "kernels" if thread < 0 else f"worker {thread}" if thread else "caller"
            events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": thread + 2, "args": {"name": name}})
        for span in spans:
            launch, common_fields = (
                launches[span.launch],
                {"pid": 1, "tid": span.thread + 2, "ts": (span.start - origin) / 1e3},
            )
            duration = (span.end - span.start) / 1e3
            events.append({"ph": "X", "name": launch["description"], "dur": duration, "args": launch, **common_fields})
            if span.thread < 0:
                events.append({"ph": "C", "name": "arena", "args": {"bytes": int(live[span.launch])}, **common_fields})
        return {"traceEvents": events, "displayTimeUnit": "ns"}


def profile_model(model: Model, arrays: list[Array], seconds: float) -> Profile:
    shapes = [array.shape for array in arrays]
    executable = model.engine.get_executable(model.signature, model.inputs, shapes, arrays, profile=True)
    call, width = executable.create_call(), len(abi.EVENT_FIELDS)
    for _ in range(_WARMUP_CALLS):
        call.run_buffered(arrays)
    buffer = np.zeros(2 + MAX_EVENTS * width, np.int64)
    call.frame[abi.TRACE] = get_address(buffer)
    buffer[1] = MAX_EVENTS
    ends, deadline = [0], time.perf_counter() + seconds
    while len(ends) == 1 or (
        len(ends) <= _MAX_CALLS and ends[-1] + 2 * ends[1] < MAX_EVENTS and time.perf_counter() < deadline
    ):
        call.run()
        ends.append(min(int(buffer[0]), MAX_EVENTS))
    events = buffer[2:].reshape(-1, width)
    calls = [list(_iter_spans(events[start:end].tolist())) for start, end in itertools.pairwise(ends)]
    return Profile(executable.metadata, len(executable.weights), calls)


def build_kernel_report(profile: Profile, threads: int) -> dict[str, Any]:
    """Returns each launch's time with its compute-bound and memory-bound lower limits."""
    rate, kernels = machine.measure_clock_rate(), []
    for index, (runs, seconds) in profile.compute_launch_times().items():
        launch = profile.metadata["launches"][index]
        cycles = runs * launch["multiplies"] / max(launch["multiplies_per_cycle"], 1) / threads
        memory = runs * launch["bytes"] / machine.measure_bandwidth(launch["bytes"] // threads) / threads
        times = {"us": seconds * 1e6, "arithmetic_floor_us": cycles / rate * 1e6, "memory_floor_us": memory * 1e6}
        kernels.append({**launch, "runs": runs, **times})
    sizes = {"arena_bytes": profile.metadata["arena_bytes"], "weight_bytes": profile.weight_bytes}
    return {"kernels": kernels, "gigahertz": rate / 1e9, **sizes}


def _iter_spans(events: list[list[int]]) -> Iterator[Span]:
    """A launch lasts until the next marker event; the thread events between two markers belong to it."""
    marker = Span(0, 0, -1, -1)
    for event in map(Span._make, events):
        if marker.launch >= 0:
            yield marker._replace(end=event.start) if event.thread < 0 else event._replace(launch=marker.launch)
        if event.thread < 0:
            marker = event

"""The event buffer of a program that was compiled for profiling. Other programs contain none of this code."""

from tensorkiln.codegen.program import KERNEL_PARAMETERS
from tensorkiln.codegen.runtime.pool import LAUNCH_PARAMETERS
from tensorkiln.codegen.runtime.system import Hosted
from tensorkiln.dialects.kernel import POINTER, k
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I32, I64, INDEX
from tensorkiln.loader import abi

UNTRACED_PARALLEL = "parallel_untraced"


def _emit_event(system: Hosted, frame: Value, **fields: Value) -> None:
    """Events past the capacity are counted but dropped."""
    buffer = system.load_word(frame, abi.TRACE, POINTER)
    with k.emit_if(buffer.not_equals(0)):
        event_index = k.atomic("add", buffer, k.constant(1, I64))
        with k.emit_if(event_index < k.load(buffer + 8, I64)):
            event = buffer + 16 + k.index(event_index) * (8 * len(abi.EVENT_FIELDS))
            for field_index, name in enumerate(abi.EVENT_FIELDS):
                k.store(event + 8 * field_index, k.convert(fields[name], I64))


def define_trace(code: Operation, system: Hosted) -> None:
    with k.function(code, "trace", (POINTER, I32)) as function:
        frame, launch = function.body.arguments
        now = system.read_clock_nanoseconds()
        _emit_event(system, frame, start=now, end=now, launch=launch, thread=k.index(-1))


def define_parallel(code: Operation, system: Hosted, scratch_stride: int) -> None:
    """Wraps each kernel in one that times it, so the pool is the same with and without tracing."""
    with k.function(code, "traced_kernel", KERNEL_PARAMETERS) as function:
        closure, first, last, scratch = function.body.arguments
        frame, kernel, arguments = (system.load_word(closure, word, POINTER) for word in range(3))
        start = system.read_clock_nanoseconds()
        k.call(kernel, arguments, first, last, scratch)
        thread = (k.convert(scratch, INDEX) - system.load_word(frame, abi.SCRATCH)) / scratch_stride
        _emit_event(system, frame, start=start, end=system.read_clock_nanoseconds(), launch=k.index(-1), thread=thread)
    with k.function(code, "parallel", LAUNCH_PARAMETERS) as function:
        *captured, tasks = function.body.arguments
        closure = k.stack(len(captured) * system.word_bytes)
        for word, value in enumerate(captured):
            system.store_word(closure, word, value)
        k.call(UNTRACED_PARALLEL, captured[0], k.address("traced_kernel"), closure, tasks)

"""The functions that `loader` calls. The loader owns the memory, and builds frames and pools itself."""

from signal import SIGINT

from tensorkiln.codegen.program import Program
from tensorkiln.codegen.runtime.core import Runtime, add_core
from tensorkiln.codegen.runtime.definitions import define_variable
from tensorkiln.codegen.runtime.system import System
from tensorkiln.dialects.kernel import POINTER, k
from tensorkiln.ir import Operation
from tensorkiln.ir.types import I32
from tensorkiln.loader.abi import FRAME_WORDS, INTERRUPTED, NEVER_STOP, PYTHON_API, STOP

_FLAG, _API = "interrupted", "python_api"


def add_runtime(program: Program) -> Runtime:
    """Adds the runtime functions that `loader.calling` calls."""
    runtime, system, (entry,) = add_core(program, export_pool=True), System(program.target), program.entries
    (body,) = (function for function in program.code.body if function["name"] == entry.symbol)
    with k.function(program.code, "run", (POINTER,), I32) as function:
        (frame,) = function.body.arguments
        inputs = system.get_word_address(frame, FRAME_WORDS)
        k.emit_return(
            k.call(entry.symbol, frame, inputs, system.get_word_address(inputs, entry.input_count), result=I32)
        )
    runtime.definitions.append(define_variable(_API))
    _add_method(program.code, system)
    if any(op.name == "k.while" for op in body.walk()):
        runtime.definitions.append(define_variable(_FLAG))
        _add_interruptible_run(program.code, system)
    return runtime


def _add_method(code: Operation, system: System) -> None:
    with k.function(code, "set_python_api", (POINTER,), exported=True) as function:
        k.store(k.address(_API), function.body.arguments[0])
    with k.function(code, "python_method", (POINTER, POINTER), POINTER, exported=True) as function:
        table = k.load(k.address(_API), POINTER)
        as_pointer, release, acquire, as_int = (
            system.load_word(table, word, POINTER) for word in range(len(PYTHON_API))
        )
        frame = k.call(as_pointer, function.body.arguments[0], result=POINTER)
        thread = k.call(release, result=POINTER)
        status = k.call("run", frame, result=I32)
        k.call(acquire, thread)
        k.emit_return(k.call(as_int, k.index(status), result=POINTER))


def _add_interruptible_run(code: Operation, system: System) -> None:
    """`run_interruptibly(frame, set_handler)` handles SIGINT while it runs. `set_handler` works like C's `signal`."""
    with k.function(code, "on_interrupt", (I32,)):
        k.store(k.address(_FLAG), k.constant(1, I32), ordering="monotonic")
    with k.function(code, "run_interruptibly", (POINTER, POINTER), I32, exported=True) as function:
        frame, set_handler = function.body.arguments
        system.store_word(frame, STOP, k.address(_FLAG))
        previous = k.call(set_handler, k.index(SIGINT), k.address("on_interrupt"), result=POINTER)
        status = k.call("run", frame, result=I32)
        k.call(set_handler, k.index(SIGINT), previous, result=POINTER)
        system.store_word(frame, STOP, system.get_word_address(frame, NEVER_STOP))
        was_interrupted = k.atomic("xchg", k.address(_FLAG), k.constant(0, I32)).not_equals(0)
        k.emit_return(k.select(was_interrupted, k.constant(INTERRUPTED, I32), status))

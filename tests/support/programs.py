"""A small handwritten Program that exercises the entire runtime without the code generator."""

import numpy as np

from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.codegen.program import CONSTANTS, KERNEL_PARAMETERS, Entry, Program
from tensorkiln.dialects import func
from tensorkiln.dialects.kernel import POINTER, k
from tensorkiln.ir.types import F32, I32, INDEX
from tensorkiln.loader.abi import FIRST_CHECK, STATE, WEIGHTS

MAX_TASKS = 100


def create_counting_program(target):
    """Returns a program whose input is (tasks, launches).

    Each launch adds weights[t] + 7 + state to output[t], for t < tasks, through the thread's scratch buffer. The state
    starts at 5 and each call increments it. `tasks` above MAX_TASKS is an error.
    """
    program = Program(
        CpuBackend(target), func.create_module(), errors=["too many tasks"], scratch_bytes=64, state_names=["calls"]
    )
    program.weights.add_array(np.arange(MAX_TASKS, dtype=np.float32))
    program.constants.add_array(np.array([7], np.int32))
    program.state.add_array(np.array([5], np.int32))
    pointer_bytes = target.family.pointer_bytes

    with k.function(program.code, "add_weights", KERNEL_PARAMETERS) as kernel:
        arguments, first, last, scratch = kernel.body.arguments
        output, weights, state = (k.load(arguments + pointer_bytes * n, POINTER) for n in range(3))
        with k.loop(last, start=first) as task:
            weight = k.convert(k.load(weights + 4 * task, F32) * 0.3 / 0.3 + 0.25, I32)
            k.store(scratch, weight + k.load(k.address(CONSTANTS), I32) + k.load(state, I32), ordering="seq_cst")
            k.store(output + 4 * task, k.load(output + 4 * task, I32) + k.load(scratch, I32, ordering="seq_cst"))

    with k.function(program.code, "entry", (POINTER,) * 3, I32) as entry:
        frame, inputs, outputs = entry.body.arguments
        tasks, launches = (k.convert(k.load(k.load(inputs, POINTER) + 4 * n, I32), INDEX) for n in range(2))
        with k.emit_if(tasks > MAX_TASKS):
            k.emit_return(k.constant(FIRST_CHECK, I32))
        output, arguments = k.load(outputs, POINTER), k.stack(3 * pointer_bytes)
        weights, state = (k.load(frame + pointer_bytes * slot, POINTER) for slot in (WEIGHTS, STATE))
        for n, pointer in enumerate((output, weights, state)):
            k.store(arguments + pointer_bytes * n, pointer)
        k.call("memset", output, k.index(0), k.index(4 * MAX_TASKS), result=POINTER)
        with k.loop(launches):
            k.call("parallel", frame, k.address("add_weights"), arguments, tasks)
        k.store(state, k.load(state, I32) + 1)
        k.emit_return(k.constant(0, I32))

    program.entries.append(Entry("main", "entry", 1))
    return program

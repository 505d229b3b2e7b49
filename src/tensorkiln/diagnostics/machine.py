"""Microbenchmarks of the host, for the roofline bounds that a profile shows beside each kernel's time."""

import ctypes
import functools
import time
import timeit

import numpy as np

from tensorkiln.backends.cpu import targets
from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.codegen.program import Program
from tensorkiln.compiler.object_code import emit_single_object
from tensorkiln.dialects import func
from tensorkiln.dialects.kernel import k
from tensorkiln.ir.types import I32
from tensorkiln.loader.library import open_object

_STEPS, _CYCLES_PER_STEP = 1 << 18, 32
_MIN_COPY_BYTES, _MAX_COPY_BYTES = 16 << 10, 128 << 20


@functools.cache
def measure_clock_rate() -> float:
    """Returns cycles per second, by timing a dependency chain of single-cycle operations."""
    code = func.create_module()
    with k.function(code, "chain", (I32,), I32, exported=True) as function:
        (seed,) = function.body.arguments
        value = [seed]
        with k.loop(_STEPS, carry=value):
            for _ in range(_CYCLES_PER_STEP // 2):
                value[0] = (value[0] + seed) ^ seed
        k.emit_return(value[0])
    library = open_object(emit_single_object(Program(CpuBackend(targets.detect_host_target()), code)), ["chain"])
    chain = functools.partial(library.get_function("chain"), ctypes.c_int(3))
    return _STEPS * _CYCLES_PER_STEP / min(timeit.repeat(chain, timer=time.perf_counter, repeat=8, number=1))


def measure_bandwidth(footprint: int) -> float:
    """Returns the bytes per second that one core reads plus writes when copying within `footprint` bytes."""
    return _measure_copy_rate(min(max(1 << footprint.bit_length() >> 1, _MIN_COPY_BYTES), _MAX_COPY_BYTES))


@functools.cache
def _measure_copy_rate(footprint: int) -> float:
    source, destination = (half.data for half in np.ones((2, footprint // 2), np.uint8))
    copy_count = max(1, (4 << 20) // footprint)
    copy = functools.partial(destination.__setitem__, slice(None), source)
    return footprint * copy_count / min(timeit.repeat(copy, repeat=5, number=copy_count))

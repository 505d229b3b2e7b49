"""The contract between generated code and its callers: the calling convention, and a library's metadata.

An entry point is `i32 entry(frame, inputs, outputs)`. The last two are arrays of pointers to dense tensors that do
not overlap. It returns 0, INTERRUPTED, or FIRST_CHECK plus an index into the error messages.

A kernel is `void kernel(arguments, first, last, scratch)`, and runs the tasks first <= t < last. Entry points call
small kernels directly, and otherwise two functions that the runtime defines:

    void parallel(frame, kernel, arguments, index tasks)   runs all tasks, each thread with its own scratch
    void trace(frame, i32 launch)                          when profiling: records the start of `launch` (-1: idle)

The words of a frame and of a pool are as wide as a pointer.
"""

from collections.abc import Sequence
from typing import Any, TypedDict

ALIGNMENT = 64
LINE_BYTES = 256  # bytes; separates data that different threads write, to avoid false sharing on every target
INTERRUPTED, FIRST_CHECK = 1, 16  # entry point statuses; a failed check adds its index
MAX_THREADS = 256

# Frame layout. The pool and the trace are optional. Python appends the input addresses, then the output addresses.
ARENA = 0  # `arena_bytes`, aligned; its content is not preserved between calls
WEIGHTS = 1  # aligned
STATE = 2  # aligned
SCRATCH = 3  # the calling thread's `scratch_bytes`, aligned
STOP = 4  # points to an i32 that loops poll; a nonzero value aborts the call
POOL, TRACE, NEVER_STOP, ALLOCATION, FRAME_WORDS = range(5, 10)  # only the runtime reads these

# Pool layout. It is zero-initialized except for the first two words: the thread count and the worker function.
# Only the pool of a C context has an owner, which `codegen.runtime.fork` describes.
THREADS, WORKER, BUSY, STARTED, QUIT, OWNER = range(6)

# The state variable of all unseeded random ops: a 64-bit Philox key and counter. It is compiled as zeros, and
# the allocator of the state fills it with entropy.
RANDOM_STATE, RANDOM_STATE_BYTES = "unseeded random state", 16

# A trace is a count, a capacity and events, all of 64-bit integers. A launch's own event has the thread -1.
EVENT_FIELDS = ("start", "end", "launch", "thread")


def align_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def compute_pool_bytes(threads: int) -> int:
    """One line for the settings, one for the pending task count, and one for each thread's task range."""
    return LINE_BYTES * (2 + threads)


def compute_scratch_stride(scratch_bytes: int) -> int:
    return align_size(max(scratch_bytes, 1))


# The functions of Python's stable ABI that a library's `python_method` calls, in the order of its table.
PYTHON_API = ("PyLong_AsVoidPtr", "PyEval_SaveThread", "PyEval_RestoreThread", "PyLong_FromSsize_t")

# The fields of each `TensorInfo`, with the dtype by name, for the inputs and then for the outputs.
type SignatureData = Sequence[Sequence[Sequence[Any]]]


class LaunchData(TypedDict):
    """`codegen.program.Launch` documents the fields."""

    kernel: str
    description: str
    location: str
    multiplies: int
    bytes: int
    multiplies_per_cycle: int


class LibraryMetadata(TypedDict):
    """JSON-serializable, since the cache stores it with the library. Tuples are deserialized as lists."""

    signature: SignatureData  # run-time lengths follow the named inputs, and run-time extents the named outputs
    extents: Sequence[Sequence[int]]  # an output's index, its axis, and the index of the output that holds the extent
    lengths: Sequence[Sequence[int]]  # an input's index and axis
    formulas: dict[str, Any]  # see `loader.lengths`
    exports: list[str]
    errors: list[str]  # indexed by status - FIRST_CHECK
    arena_bytes: int
    scratch_bytes: int
    variables: Sequence[tuple[str, int, int]]  # name, offset in the state, size
    launches: list[LaunchData]  # empty unless profiling
    allocations: Sequence[tuple[int, int, int]]  # size, first and last step; empty unless profiling

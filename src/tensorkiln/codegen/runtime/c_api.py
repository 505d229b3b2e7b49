"""The functions that a header declares. A context is a frame, followed by state, arena, scratch and pool."""

from collections.abc import Mapping
from typing import NamedTuple

from tensorkiln.codegen.program import Program
from tensorkiln.codegen.runtime import features, fork
from tensorkiln.codegen.runtime.core import Runtime, add_core
from tensorkiln.codegen.runtime.system import Hosted, System, get_system
from tensorkiln.dialects.kernel import POINTER, k
from tensorkiln.ir import Value
from tensorkiln.ir.types import I32, I64, INDEX
from tensorkiln.loader import abi
from tensorkiln.loader.abi import ALIGNMENT, align_size

_WEIGHTS, _INITIAL_STATE = "weights", "initial_state"


class ContextLayout(NamedTuple):
    """Offsets in a context, and its size with one thread."""

    state: int
    arena: int
    scratch: int
    size: int


def compute_context_layout(program: Program) -> ContextLayout:
    state = align_size(abi.FRAME_WORDS * program.target.family.pointer_bytes)
    arena = state + program.state.size
    scratch = arena + align_size(program.arena_bytes)
    return ContextLayout(state, arena, scratch, scratch + abi.compute_scratch_stride(program.scratch_bytes))


def find_random_state(program: Program) -> int | None:
    """The offset in a context of the state of the unseeded random ops, if the program has any."""
    if abi.RANDOM_STATE not in program.state_names:
        return None
    return compute_context_layout(program).state + program.state.arrays[program.state_names.index(abi.RANDOM_STATE)][0]


def add_runtime(program: Program, prefix: str, entry_point_wrappers: Mapping[str, str]) -> Runtime:
    """`entry_point_wrappers` maps the name of each exported function that runs a signature to the symbol of its
    entry point."""
    runtime, system, code = add_core(program, export_pool=False), get_system(program.target), program.code
    runtime.definitions += features.get_definitions(program.target)
    is_zero_initialized = not any(any(chunk) for chunk in program.state.iterate_chunks(program.target))
    runtime.blobs |= ({} if is_zero_initialized else {_INITIAL_STATE: program.state}) | {_WEIGHTS: program.weights}

    with k.function(code, f"{prefix}_reset", (POINTER,), exported=True) as function:
        if program.state.size:
            _emit_reset(program, system, is_zero_initialized, *function.body.arguments)
    if (random_offset := find_random_state(program)) is not None:
        with k.function(code, f"{prefix}_seed", (POINTER, I64), exported=True) as function:
            frame, seed = function.body.arguments
            _emit_zero_fill(frame + random_offset, k.index(abi.RANDOM_STATE_BYTES))
            k.store(frame + random_offset, seed)
    with k.function(code, f"{prefix}_init", (POINTER,), POINTER, exported=True) as function:
        _emit_init(program, system, prefix, *function.body.arguments)
    for name, entry in entry_point_wrappers.items():
        with k.function(code, name, (POINTER,) * 3, INDEX, exported=True) as function:
            if runtime.has_pool and isinstance(system, Hosted):
                fork.reinitialize_pool_after_fork(system, function.body.arguments[0])
            k.emit_return(k.index(k.call(entry, *function.body.arguments, result=I32)))
    if isinstance(system, Hosted):
        with k.function(code, f"{prefix}_create", (I32,), POINTER, exported=True) as function:
            _emit_create(program, system, prefix, runtime.has_pool, *function.body.arguments)
        with k.function(code, f"{prefix}_destroy", (POINTER,), exported=True) as function:
            _emit_destroy(system, runtime.has_pool, *function.body.arguments)
    return runtime


def _emit_zero_fill(memory: Value, size: Value) -> None:
    k.call("memset", memory, k.index(0), size, result=POINTER)


def _emit_return_null_if(condition: Value) -> None:
    with k.emit_if(condition):
        k.emit_return(k.constant(0, POINTER))


def _emit_reset(program: Program, system: System, is_zero_initialized: bool, frame: Value) -> None:
    """Preserves the unseeded random state, so that a reset does not repeat its numbers."""
    offset = find_random_state(program)
    addresses = [] if offset is None else [frame + (offset + n) for n in range(0, abi.RANDOM_STATE_BYTES, 8)]
    preserved = [k.load(address, I64) for address in addresses]
    state, size = system.load_word(frame, abi.STATE, POINTER), k.index(program.state.size)
    if is_zero_initialized:
        _emit_zero_fill(state, size)
    else:
        k.call("memcpy", state, k.address(_INITIAL_STATE), size, result=POINTER)
    for address, word in zip(addresses, preserved, strict=True):
        k.store(address, word)


def _emit_init(program: Program, system: System, prefix: str, frame: Value) -> None:
    _emit_return_null_if(~features.emit_feature_check(program.target))
    _emit_return_null_if(frame.equals(0) | (k.convert(frame, INDEX) & ALIGNMENT - 1).not_equals(0))
    layout = compute_context_layout(program)
    words: dict[int, Value | int] = dict.fromkeys(range(abi.FRAME_WORDS), 0)
    words[abi.ARENA] = frame + layout.arena
    words[abi.WEIGHTS] = k.address(_WEIGHTS)
    words[abi.STATE] = frame + layout.state
    words[abi.SCRATCH] = frame + layout.scratch
    words[abi.STOP] = system.get_word_address(frame, abi.NEVER_STOP)
    for word, value in words.items():
        system.store_word(frame, word, value)
    if (random_offset := find_random_state(program)) is not None:
        _emit_return_null_if(~system.read_entropy(frame + random_offset, abi.RANDOM_STATE_BYTES))
    k.call(f"{prefix}_reset", frame)
    k.emit_return(frame)


def _emit_create(program: Program, system: Hosted, prefix: str, has_pool: bool, requested_threads: Value) -> None:
    _emit_return_null_if(~features.emit_feature_check(program.target))
    layout, stride = compute_context_layout(program), abi.compute_scratch_stride(program.scratch_bytes)
    available_bytes = (
        (1 << 8 * system.word_bytes - 1) - layout.size - abi.compute_pool_bytes(abi.MAX_THREADS) - ALIGNMENT
    )
    threads = k.clamp(
        k.index(requested_threads), 1, max(min(abi.MAX_THREADS, available_bytes // stride), 1) if has_pool else 1
    )
    pool_offset, pool_size = layout.scratch + threads * stride, abi.compute_pool_bytes(0) + threads * abi.LINE_BYTES
    allocation = k.call("malloc", pool_offset + pool_size + ALIGNMENT, result=POINTER)
    _emit_return_null_if(allocation.equals(0))
    frame = k.call(f"{prefix}_init", allocation + (-k.convert(allocation, INDEX) & ALIGNMENT - 1), result=POINTER)
    with k.emit_if(frame.equals(0)):
        k.call("free", allocation)
        k.emit_return(frame)
    system.store_word(frame, abi.ALLOCATION, allocation)
    if has_pool:
        with k.emit_if(threads > 1):
            owner = system.allocate_fork_marker()
            with k.emit_if(owner.equals(0)):
                k.call("free", allocation)
                k.emit_return(owner)
            fork.initialize_pool(system, frame + pool_offset, threads, owner)
            system.store_word(frame, abi.POOL, frame + pool_offset)
    k.emit_return(frame)


def _emit_destroy(system: Hosted, has_pool: bool, frame: Value) -> None:
    with k.emit_if(frame.not_equals(0)):
        if has_pool:
            fork.reinitialize_pool_after_fork(system, frame)
            pool = system.load_word(frame, abi.POOL, POINTER)
            with k.emit_if(pool.not_equals(0)):
                k.call("pool_stop", pool)
                system.free_fork_marker(system.load_word(pool, abi.OWNER, POINTER))
        k.call("free", system.load_word(frame, abi.ALLOCATION, POINTER))

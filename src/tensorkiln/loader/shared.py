"""The threads and state that a model's specializations share. Both are reinitialized in the child of a fork."""

import ctypes
import os
import weakref
from _thread import allocate_lock
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.loader import abi
from tensorkiln.loader.library import Library
from tensorkiln.loader.memory import Array, allocate_aligned, get_address

Variable = tuple[str, int, int]  # name, offset, size
_RANDOM_VARIABLE = abi.RANDOM_STATE, abi.RANDOM_STATE_BYTES


class Pool:
    """Worker threads. Their main loop is in `library`, and they run the kernels of any library."""

    def __init__(self, library: Library, threads: int) -> None:
        self._library, self._threads = library, threads
        self._words = allocate_aligned(abi.compute_pool_bytes(threads)).view(np.uintp)
        self.address = get_address(self._words)
        # The finalizer keeps the code and the memory alive until the workers have exited, in any collection order.
        weakref.finalize(self, _stop_workers, library, self._words)
        self.discard_workers()

    def discard_workers(self) -> None:
        self._words[:] = 0
        self._words[abi.THREADS] = self._threads
        self._words[abi.WORKER] = self._library.addresses["pool_worker"]


def _stop_workers(library: Library, pool: Array) -> None:
    library.get_function("pool_stop", None)(ctypes.c_void_p(get_address(pool)))


class StateBlock:
    """The variables of a model, in the layout of one or more of its specializations."""

    def __init__(self, initial: Array, variables: Sequence[Variable]) -> None:
        self.initial = initial
        self.memory = allocate_aligned(len(initial))
        self.memory[:] = initial
        self.views = {(name, size): self.memory[offset : offset + size] for name, offset, size in variables}


class SharedResources:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.compile_lock = allocate_lock()
        self.state_lock = allocate_lock()  # held during each call that has state
        self.partitioned_call_lock = allocate_lock()  # held across all parts of such a call that spans devices
        self.active_block: StateBlock | None = None
        self.read_entropy: Callable[[int], bytes] = os.urandom
        self._pool: Pool | None = None
        self._blocks: dict[object, StateBlock] = {}
        self._latest: dict[tuple[str, int], Array] = {}  # the buffer with each variable's current value
        _INSTANCES.add(self)

    def get_pool_address(self, library: Library) -> int:
        """Returns the address of the pool, or 0 if `library` runs on one thread."""
        if self.threads == 1 or "pool_worker" not in library.addresses:
            return 0
        self._pool = self._pool or Pool(library, self.threads)
        return self._pool.address

    def get_state_block(self, initial: Array, variables: Sequence[Variable]) -> StateBlock:
        """Equal initial values are one array, so equal layouts share one block."""
        if (key := (id(initial), repr(variables))) not in self._blocks:
            self._blocks[key] = StateBlock(initial, variables)
        return self._blocks[key]

    def activate_block(self, block: StateBlock) -> None:
        """Copies into `block` the variables that calls have written in other blocks."""
        if _RANDOM_VARIABLE in block.views and _RANDOM_VARIABLE not in self._latest:
            self._latest[_RANDOM_VARIABLE] = np.frombuffer(self.read_entropy(abi.RANDOM_STATE_BYTES), np.uint8)
        for variable, view in block.views.items():
            if (latest := self._latest.get(variable, view)) is not view:
                view[:] = latest
            self._latest[variable] = view
        self.active_block = block

    def reset(self) -> None:
        with self.state_lock:
            for block in list(self._blocks.values()):
                block.memory[:] = block.initial
            self._latest, self.active_block = {}, None

    def snapshot_state(self) -> dict[tuple[str, int], Array]:
        """Omits the unseeded random state, so that each restored copy has its own stream."""
        with self.state_lock:
            return {variable: view.copy() for variable, view in self._latest.items() if variable != _RANDOM_VARIABLE}

    def restore_state(self, variables: dict[tuple[str, int], Array]) -> None:
        with self.state_lock:
            self._latest, self.active_block = dict(variables), None

    def reinitialize_after_fork(self) -> None:
        self.compile_lock, self.state_lock, self.partitioned_call_lock = (
            allocate_lock(),
            allocate_lock(),
            allocate_lock(),
        )
        if self._latest.pop(_RANDOM_VARIABLE, None) is not None:
            self.active_block = None  # the next call reads new entropy
        if self._pool:
            self._pool.discard_workers()


def _reinitialize_instances() -> None:
    for shared in _INSTANCES:
        shared.reinitialize_after_fork()


_INSTANCES: weakref.WeakSet[SharedResources] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reinitialize_instances)

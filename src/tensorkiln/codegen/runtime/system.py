"""The runtime's interface to the operating system and the processor.

C's `int` is passed as an index, since several ABIs require it to be extended to the width of a register.
"""

from tensorkiln.codegen.target import Target
from tensorkiln.dialects.kernel import POINTER, k
from tensorkiln.ir import Value
from tensorkiln.ir.types import BOOL, F64, I32, I64, INDEX, Type

_SPIN_HINTS = {"x86_64": ("llvm.x86.sse2.pause",), "aarch64": ("llvm.aarch64.isb", 15), "armv7": ("llvm.arm.hint", 1)}


class System:
    """Bare metal: memory access, but no heap and no threads."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.word_bytes = target.family.pointer_bytes

    def get_word_address(self, record: Value, word_index: int) -> Value:
        return record + word_index * self.word_bytes

    def load_word(self, record: Value, word_index: int, type: Type = INDEX, ordering: str | None = None) -> Value:
        return k.load(self.get_word_address(record, word_index), type, ordering=ordering)

    def store_word(self, record: Value, word_index: int, value: Value | int, ordering: str | None = None) -> None:
        k.store(
            self.get_word_address(record, word_index),
            value if isinstance(value, Value) else k.index(value),
            ordering=ordering,
        )

    def read_entropy(self, destination: Value, byte_count: int) -> Value:
        """Returns whether it succeeded. Bare metal has no entropy source, so only the address distinguishes buffers."""
        k.call("memset", destination, k.index(0), k.index(byte_count), result=POINTER)
        k.store(destination, destination)
        return k.constant(True, BOOL)

    def emit_spin_hint(self) -> None:
        """Emits the processor's spin-wait hint."""
        if hint := _SPIN_HINTS.get(self.target.family.name):
            k.call(str(hint[0]), *(k.constant(number, I32) for number in hint[1:]))


class Hosted(System):
    """An operating system: POSIX unless a subclass overrides it.

    A thread or a semaphore is passed as the address of the 4 words that store it.
    """

    monotonic_clock = 1

    def read_entropy(self, destination: Value, byte_count: int) -> Value:
        error: Value = k.call("getentropy", destination, k.index(byte_count), result=I32)
        return error.equals(0)

    def get_process_id(self) -> Value:
        return k.index(k.call("getpid", result=I32))

    def allocate_fork_marker(self) -> Value:
        """Returns a word that is zeroed in the child of a fork, if the system supports that; null if out of memory."""
        address: Value = k.call("malloc", k.index(self.word_bytes), result=POINTER)
        return address

    def free_fork_marker(self, address: Value) -> None:
        k.call("free", address)

    def start_thread(self, thread: Value, function: Value, argument: Value) -> Value:
        """Returns whether the thread started."""
        error: Value = k.call("pthread_create", thread, k.index(0), function, argument, result=I32)
        return error.equals(0)

    def join_thread(self, thread: Value) -> None:
        k.call("pthread_join", k.load(thread, POINTER), k.index(0))

    def yield_thread(self) -> None:
        k.call("sched_yield")

    def create_semaphore(self, semaphore: Value) -> None:
        k.call("sem_init", semaphore, k.index(0), k.index(0))

    def destroy_semaphore(self, semaphore: Value) -> None:
        k.call("sem_destroy", semaphore)

    def wait_semaphore(self, semaphore: Value) -> None:
        """May return early."""
        k.call("sem_wait", semaphore)

    def post_semaphore(self, semaphore: Value) -> None:
        k.call("sem_post", semaphore)

    def read_clock_nanoseconds(self) -> Value:
        time = k.stack(16)
        k.call("clock_gettime", k.index(self.monotonic_clock), time)
        return k.convert(self.load_word(time, 0), I64) * 1_000_000_000 + k.convert(self.load_word(time, 1), I64)


class Linux(Hosted):
    PROT_READ_WRITE, MAP_PRIVATE_ANONYMOUS, MADV_WIPEONFORK = 0x3, 0x22, 18  # the same on all our targets

    def allocate_fork_marker(self) -> Value:
        """Before Linux 4.14 `madvise` fails, and a child inherits the word."""
        arguments = 0, self.word_bytes, self.PROT_READ_WRITE, self.MAP_PRIVATE_ANONYMOUS, -1, 0
        address = k.call("mmap", *map(k.index, arguments), result=POINTER)
        is_mapped = k.convert(address, INDEX).not_equals(-1)
        with k.emit_if(is_mapped):
            k.call("madvise", address, k.index(self.word_bytes), k.index(self.MADV_WIPEONFORK))
        return k.select(is_mapped, address, k.constant(0, POINTER))

    def free_fork_marker(self, address: Value) -> None:
        k.call("munmap", address, k.index(self.word_bytes))


class MacOS(Hosted):
    """It has no unnamed POSIX semaphores."""

    monotonic_clock = 4

    def create_semaphore(self, semaphore: Value) -> None:
        k.store(semaphore, k.call("dispatch_semaphore_create", k.index(0), result=POINTER))

    def destroy_semaphore(self, semaphore: Value) -> None:
        k.call("dispatch_release", k.load(semaphore, POINTER))

    def wait_semaphore(self, semaphore: Value) -> None:
        k.call("dispatch_semaphore_wait", k.load(semaphore, POINTER), _get_infinite_timeout())

    def post_semaphore(self, semaphore: Value) -> None:
        k.call("dispatch_semaphore_signal", k.load(semaphore, POINTER))


class Windows(Hosted):
    def get_process_id(self) -> Value:
        """A constant suffices, since there is no fork."""
        return k.index(1)

    def read_entropy(self, destination: Value, byte_count: int) -> Value:
        error: Value = k.constant(0, I32)
        for offset in range(0, byte_count, 4):
            error |= k.call("rand_s", destination + offset, result=I32)
        return error.equals(0)

    def start_thread(self, thread: Value, function: Value, argument: Value) -> Value:
        zero = k.index(0)
        handle: Value = k.call("CreateThread", zero, zero, function, argument, zero, zero, result=POINTER)
        k.store(thread, handle)
        return handle.not_equals(0)

    def join_thread(self, thread: Value) -> None:
        self.wait_semaphore(thread)
        self.destroy_semaphore(thread)

    def yield_thread(self) -> None:
        k.call("SwitchToThread")

    def create_semaphore(self, semaphore: Value) -> None:
        zero = k.index(0)
        k.store(semaphore, k.call("CreateSemaphoreA", zero, zero, k.index(1 << 30), zero, result=POINTER))

    def destroy_semaphore(self, semaphore: Value) -> None:
        k.call("CloseHandle", k.load(semaphore, POINTER))

    def wait_semaphore(self, semaphore: Value) -> None:
        k.call("WaitForSingleObject", k.load(semaphore, POINTER), _get_infinite_timeout())

    def post_semaphore(self, semaphore: Value) -> None:
        k.call("ReleaseSemaphore", k.load(semaphore, POINTER), k.index(1), k.index(0))

    def read_clock_nanoseconds(self) -> Value:
        ticks, rate = k.stack(8), k.stack(8)
        k.call("QueryPerformanceCounter", ticks)
        k.call("QueryPerformanceFrequency", rate)
        return k.convert(k.convert(k.load(ticks, I64), F64) * 1e9 / k.convert(k.load(rate, I64), F64), I64)


def _get_infinite_timeout() -> Value:
    return k.index(-1)


def get_system(target: Target) -> System:
    return {"linux": Linux, "macos": MacOS, "windows": Windows, "none": System}[target.system](target)

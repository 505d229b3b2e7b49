"""The thread pool, and `parallel`.

A launch divides its tasks into one contiguous task range per thread, so that a thread processes the same rows in
consecutive kernels. Any thread claims tasks from a range by atomically subtracting from its count, and only then reads
their description: a launch cannot end while a claim is outstanding, so even a late claim belongs to the current launch.
A thread that has finished its range steals from the others. The caller also runs tasks, so it never waits for a
worker to wake, only for tasks in progress. For the same reason a lost wake-up costs time but not correctness, and needs
no fence.

Workers start at the first launch. If the pool is busy, the caller runs its launch serially.
"""

import contextlib
from collections.abc import Iterator

from tensorkiln.codegen.runtime.system import Hosted, System
from tensorkiln.dialects.kernel import POINTER, k
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import INDEX
from tensorkiln.loader import abi
from tensorkiln.loader.abi import BUSY, LINE_BYTES, QUIT, STARTED, THREADS, WORKER

LAUNCH_PARAMETERS = (POINTER, POINTER, POINTER, INDEX)  # frame, kernel, arguments, tasks

# The words of a task range. Those that each launch writes fit one cache line.
_REMAINING, _END, _KERNEL, _ARGUMENTS, _SCRATCH, _STRIDE, _ASLEEP = range(7)
_POOL, _THREAD_INDEX, _HAS_THREAD, _THREAD, _SEMAPHORE = 8, 9, 10, 12, 16

# A waiting thread polls in bursts and yields between them. A worker sleeps after about a millisecond of that.
_POLLS_PER_BURST, _BURSTS_BEFORE_SLEEP = 512, 96


def _get_pending_count_address(pool: Value) -> Value:
    return pool + LINE_BYTES


def _get_task_range(pool: Value, thread_index: Value) -> Value:
    return pool + (thread_index + 2) * LINE_BYTES


def define_serial(code: Operation, system: System, name: str) -> None:
    """`parallel` for a machine without threads."""
    with k.function(code, name, LAUNCH_PARAMETERS) as function:
        _emit_serial_run(system, *function.body.arguments)


def _emit_serial_run(system: System, frame: Value, kernel: Value, arguments: Value, tasks: Value) -> None:
    k.call(kernel, arguments, k.index(0), tasks, system.load_word(frame, abi.SCRATCH, POINTER))


def define_pool(code: Operation, system: Hosted, name: str, scratch_stride: int, exported: bool) -> None:
    """Defines `parallel` under `name`, `pool_worker` and `pool_stop(pool)`."""
    with k.function(code, "pool_work", (POINTER, INDEX)) as function:
        _emit_task_loop(system, *function.body.arguments)
    with k.function(code, "pool_worker", (POINTER,), POINTER, exported) as function:
        _emit_worker_loop(system, *function.body.arguments)
    with k.function(code, "pool_stop", (POINTER,), exported=exported) as function:
        _emit_stop_workers(system, *function.body.arguments)
    with k.function(code, name, LAUNCH_PARAMETERS) as function:
        _emit_launch(system, scratch_stride, *function.body.arguments)


def _emit_launch(system: Hosted, stride: int, frame: Value, kernel: Value, arguments: Value, tasks: Value) -> None:
    pool = system.load_word(frame, abi.POOL, POINTER)
    is_serial = [pool.equals(0) | (tasks < 2)]
    with k.emit_if(~is_serial[0], is_serial):
        is_serial[0] = k.atomic("xchg", system.get_word_address(pool, BUSY), k.index(1)).not_equals(0)
    with k.emit_if(is_serial[0]):
        _emit_serial_run(system, frame, kernel, arguments, tasks)
        k.emit_return()
    with k.emit_if(system.load_word(pool, STARTED).equals(0)):
        _emit_start_workers(system, pool)

    k.store(_get_pending_count_address(pool), tasks, ordering="monotonic")
    threads = system.load_word(pool, THREADS)
    unassigned = [tasks]
    with k.loop(k.minimum(threads, tasks), carry=unassigned) as thread_index:
        task_range, count = _get_task_range(pool, thread_index), (unassigned[0] - 1) / (threads - thread_index) + 1
        unassigned[0] -= count
        system.store_word(task_range, _END, tasks - unassigned[0])
        system.store_word(task_range, _KERNEL, kernel)
        system.store_word(task_range, _ARGUMENTS, arguments)
        system.store_word(task_range, _SCRATCH, system.load_word(frame, abi.SCRATCH, POINTER))
        system.store_word(task_range, _STRIDE, stride)
        system.store_word(task_range, _REMAINING, count, "release")
    with k.loop(k.minimum(threads, tasks), start=1) as thread_index:
        task_range = _get_task_range(pool, thread_index)
        with k.emit_if(system.load_word(task_range, _ASLEEP, ordering="monotonic").not_equals(0)):
            system.store_word(task_range, _ASLEEP, 0, "monotonic")
            system.post_semaphore(system.get_word_address(task_range, _SEMAPHORE))

    k.call("pool_work", pool, k.index(0))
    with k.emit_do_while() as repeat_if:
        with k.loop(_POLLS_PER_BURST):
            with k.emit_if(k.load(_get_pending_count_address(pool), INDEX, ordering="acquire").equals(0)):
                system.store_word(pool, BUSY, 0, "release")
                k.emit_return()
            system.emit_spin_hint()
        system.yield_thread()
        repeat_if(k.index(0).equals(0))


def _emit_task_loop(system: Hosted, pool: Value, thread_index: Value) -> None:
    """Drains every task range, starting with `thread_index`'s. Each claim takes half of the remaining tasks."""
    threads, completed = system.load_word(pool, THREADS), [k.index(0)]
    with k.loop(thread_index + threads, start=thread_index, carry=completed) as range_index:
        task_range = _get_task_range(pool, k.select(range_index < threads, range_index, range_index - threads))
        with k.emit_do_while(completed) as repeat_if:
            observed = system.load_word(task_range, _REMAINING, ordering="monotonic")
            with k.emit_if(observed > 0, completed):
                requested = (observed + 1) >> 1
                remaining = k.atomic("sub", system.get_word_address(task_range, _REMAINING), requested)
                with k.emit_if(remaining > 0, completed):
                    first, count = system.load_word(task_range, _END) - remaining, k.minimum(requested, remaining)
                    scratch = system.load_word(task_range, _SCRATCH, POINTER) + thread_index * system.load_word(
                        task_range, _STRIDE
                    )
                    kernel, arguments = (system.load_word(task_range, word, POINTER) for word in (_KERNEL, _ARGUMENTS))
                    k.call(kernel, arguments, first, first + count, scratch)
                    completed[0] += count
            repeat_if(observed > 1)
    with k.emit_if(completed[0] > 0):
        k.atomic("sub", _get_pending_count_address(pool), completed[0])


def _emit_worker_loop(system: Hosted, task_range: Value) -> None:
    pool, idle_bursts = system.load_word(task_range, _POOL, POINTER), [k.index(0)]
    with k.emit_do_while(idle_bursts) as repeat_if:
        with k.emit_do_while(polls := [k.index(0)]) as poll_if:
            system.emit_spin_hint()
            polls[0] += 1
            poll_if(
                (system.load_word(task_range, _REMAINING, ordering="monotonic") <= 0) & (polls[0] < _POLLS_PER_BURST)
            )
        has_tasks = polls[0] < _POLLS_PER_BURST
        idle_bursts[0] = k.select(has_tasks, k.index(0), idle_bursts[0] + 1)
        with k.emit_if(has_tasks):
            k.call("pool_work", pool, system.load_word(task_range, _THREAD_INDEX))
        with k.emit_if(~has_tasks):
            system.yield_thread()
        with k.emit_if(idle_bursts[0] >= _BURSTS_BEFORE_SLEEP, idle_bursts):
            system.store_word(task_range, _ASLEEP, 1, "monotonic")
            system.wait_semaphore(system.get_word_address(task_range, _SEMAPHORE))
            idle_bursts[0] = k.index(0)
        repeat_if(system.load_word(pool, QUIT, ordering="acquire").equals(0))
    k.emit_return(k.constant(0, POINTER))


@contextlib.contextmanager
def _emit_loop_over_workers(system: Hosted, pool: Value) -> Iterator[Value]:
    with k.loop(system.load_word(pool, THREADS), start=1) as thread_index:
        task_range = _get_task_range(pool, thread_index)
        with k.emit_if(system.load_word(task_range, _HAS_THREAD).not_equals(0)):
            yield task_range


def _emit_start_workers(system: Hosted, pool: Value) -> None:
    """If a thread cannot be created, the others run its task range."""
    system.store_word(pool, STARTED, 1)
    with k.loop(system.load_word(pool, THREADS), start=1) as thread_index:
        task_range = _get_task_range(pool, thread_index)
        system.store_word(task_range, _POOL, pool)
        system.store_word(task_range, _THREAD_INDEX, thread_index)
        system.create_semaphore(system.get_word_address(task_range, _SEMAPHORE))
        with k.emit_if(
            system.start_thread(
                system.get_word_address(task_range, _THREAD), system.load_word(pool, WORKER, POINTER), task_range
            )
        ):
            system.store_word(task_range, _HAS_THREAD, 1)


def _emit_stop_workers(system: Hosted, pool: Value) -> None:
    system.store_word(pool, QUIT, 1, "release")
    with _emit_loop_over_workers(system, pool) as task_range:
        system.post_semaphore(system.get_word_address(task_range, _SEMAPHORE))
    with _emit_loop_over_workers(system, pool) as task_range:
        system.join_thread(system.get_word_address(task_range, _THREAD))
        system.destroy_semaphore(system.get_word_address(task_range, _SEMAPHORE))

"""Keeping a C context's thread pool usable in the child of a fork, which inherits the pool but not its workers.

The pool's `OWNER` points to a word that holds the id of the process that the workers belong to. Linux zeroes that word
in a child, so even a descendant that gets the same id, by reuse or in a new PID namespace, sees that it differs.
"""

from tensorkiln.codegen.runtime.system import Hosted
from tensorkiln.dialects.kernel import POINTER, k
from tensorkiln.ir import Value
from tensorkiln.ir.types import INDEX
from tensorkiln.loader.abi import BUSY, LINE_BYTES, OWNER, POOL, QUIT, STARTED, THREADS, WORKER, compute_pool_bytes


def initialize_pool(system: Hosted, pool: Value, thread_count: Value, owner: Value) -> None:
    system.store_word(pool, THREADS, thread_count)
    system.store_word(pool, WORKER, k.address("pool_worker"))
    system.store_word(pool, OWNER, owner)
    _discard_workers(system, pool)


def reinitialize_pool_after_fork(system: Hosted, frame: Value) -> None:
    """If the context's pool is inherited, discards its workers and any launch that the fork interrupted."""
    pool = system.load_word(frame, POOL, POINTER)
    with k.emit_if(pool.not_equals(0)):
        owner = system.load_word(pool, OWNER, POINTER)
        with k.emit_if(k.load(owner, INDEX).not_equals(system.get_process_id())):
            _discard_workers(system, pool)


def _discard_workers(system: Hosted, pool: Value) -> None:
    """Leaves the settings intact throughout, since another thread may fork meanwhile."""
    for word in (BUSY, STARTED, QUIT):
        system.store_word(pool, word, 0)
    k.call(
        "memset",
        pool + LINE_BYTES,
        k.index(0),
        system.load_word(pool, THREADS) * LINE_BYTES + (compute_pool_bytes(0) - LINE_BYTES),
        result=POINTER,
    )
    k.store(system.load_word(pool, OWNER, POINTER), system.get_process_id())

"""In-place updates. Dispatch formation allocates a separate buffer for each value, and copies into loop variables
and state. This pass coalesces the two buffers of such a copy where they do not interfere."""

from collections import Counter, defaultdict

from tensorkiln.codegen.memory import Buffer, get_entries, get_nested_blocks, get_steps, get_views, iterate_accesses
from tensorkiln.ir import Block, Operation
from tensorkiln.rewrite import erase_dead_code

WRITABLE_KINDS = ("alloc", "state", "output")


def bufferize_in_place(module: Operation) -> None:
    for entry in get_entries(module):
        accesses = (access for step in get_steps(entry.body) for access in iterate_accesses(step))
        _eliminate_copies(entry.body, Counter(buffer for buffer, _ in accesses))
        erase_dead_code(entry)


def _match_buffer_copy(step: Operation) -> tuple[Buffer, Buffer] | None:
    """Returns (source, destination) if `step` copies all of one buffer over all of another."""
    if step.name != "dispatch.copy":
        return None
    (source,), (destination,) = get_views(step)
    return (source.buffer, destination.buffer) if source.covers_buffer and destination.covers_buffer else None


def _eliminate_copies(block: Block, access_counts: Counter[Buffer]) -> None:
    """`access_counts` covers the entry point, so it shows which buffers only `block` accesses."""
    steps = get_steps(block)
    for step in steps:
        for nested_block in get_nested_blocks(step):
            _eliminate_copies(nested_block, access_counts)
    accesses: defaultdict[Buffer, list[tuple[int, bool]]] = defaultdict(list)
    for index, step in enumerate(steps):
        for buffer, is_write in iterate_accesses(step):
            accesses[buffer].append((index, is_write))

    def is_local(buffer: Buffer) -> bool:
        return buffer.kind == "alloc" and len(accesses[buffer]) == access_counts[buffer]

    def can_reuse_source(source: Buffer, destination: Buffer, copy_index: int) -> bool:
        """A new buffer can alias its source if the source's contents are dead while it is live."""
        if not (source.kind in WRITABLE_KINDS and is_local(destination) and accesses[destination][0][0] == copy_index):
            return False
        if destination.is_overread and source.kind == "output":
            return False
        next_index = next((index for index, _ in accesses[source] if index > copy_index), None)
        if next_index is None:
            return is_local(source)
        overwrite = _match_buffer_copy(steps[next_index])
        return overwrite is not None and overwrite[1] == source and next_index >= accesses[destination][-1][0]

    def can_compute_in_destination(source: Buffer, destination: Buffer, copy_index: int) -> bool:
        """A value can be computed in its destination if nothing else accesses the destination meanwhile."""
        if not is_local(source) or (source.is_overread and destination.kind == "output"):
            return False
        first, last = accesses[source][0][0], accesses[source][-1][0]
        if any(first <= index < copy_index for index, _ in accesses[destination]):
            return False
        both = accesses[source] + accesses[destination]
        return not any(is_write and copy_index < index <= last for index, is_write in both)

    def merge_buffers(removed: Buffer, retained: Buffer) -> Buffer:
        if removed.is_overread:
            retained.mark_overread()
        removed.op.replace([retained.op.result])
        accesses[retained] = sorted(accesses[retained] + accesses.pop(removed))
        access_counts[retained] += access_counts.pop(removed)
        return retained

    for copy_index, step in enumerate(steps):
        if (copy := _match_buffer_copy(step)) is None:
            continue
        source, destination = copy
        if source == destination:
            merged = source
        elif can_reuse_source(source, destination, copy_index):
            merged = merge_buffers(destination, source)
        elif can_compute_in_destination(source, destination, copy_index):
            merged = merge_buffers(source, destination)
        else:
            continue
        accesses[merged] = [access for access in accesses[merged] if access[0] != copy_index]
        access_counts[merged] -= 2
        step.erase()

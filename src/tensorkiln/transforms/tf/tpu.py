"""Graphs that TensorFlow marked for TPU replication.

`TPUReplicateMetadata` names a cluster and its number of replicas. `TPUReplicatedInput` maps one value per replica
to a single value inside the cluster, and `TPUReplicatedOutput` does the reverse.
"""

from collections.abc import Sequence

import numpy as np

from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.formats.mlir.attributes import Numbers
from tensorkiln.ir import (
    Block,
    Operation,
    Region,
    Trait,
    Value,
    build_value,
    create_op,
    inline_block,
    insert_before,
    insert_into,
    insert_op,
)
from tensorkiln.ir.constraints import INTEGER, INTEGERS

METADATA, INPUT, OUTPUT = "tf.TPUReplicateMetadata", "tf.TPUReplicatedInput", "tf.TPUReplicatedOutput"
MAX_REPLICAS = 1024
_CLUSTER_ATTRIBUTES = ("_replication_info", "_tpu_replicate")
_GROUPING = ("tf_device.cluster", "tf_device.launch")


def _get_cluster_name(op: Operation) -> object:
    return next((op.attributes[name] for name in _CLUSTER_ATTRIBUTES if name in op.attributes), None)


def form_clusters(module: Operation) -> None:
    for op in module.walk():
        if op.name == "tf.TPUCompilationResult" and not any(result.users for result in op.results):
            op.erase()
    for metadata in [op for op in module.walk() if op.name == METADATA]:
        _form_cluster(metadata)
    for op in module.walk():
        if op.name in (INPUT, OUTPUT) and any(result.users for result in op.results):
            raise op.make_error("it belongs to no cluster with a TPUReplicateMetadata")
        if op.name in (INPUT, OUTPUT):
            op.erase()


def _form_cluster(metadata: Operation) -> None:
    block, name, count = metadata.block, _get_cluster_name(metadata), metadata["num_replicas"]
    assert block is not None
    if not (isinstance(name, str) and isinstance(count, int) and count > 0):
        raise metadata.make_error(
            f"it needs a cluster name and a positive num_replicas, got {name!r:.80} and {count!r:.80}"
        )
    if any(op.name == METADATA and _get_cluster_name(op) == name and op is not metadata for op in block):
        raise metadata.make_error(f"the cluster {name} has a second TPUReplicateMetadata")
    metadata.erase()
    inputs, members, outputs = _collect_cluster(block, name, count)
    if not members and not outputs:
        return
    packed = [op for op in inputs if op.attributes.get("is_packed")]
    replicated = [op for op in inputs if op not in packed]
    for op in inputs:
        if len(op.operands) != (expected := 1 if op in packed else count):
            raise op.make_error(f"expected {expected} operands, not {len(op.operands)}")
    for op in outputs:
        if (len(op.operands), len(op.results)) != (1, count):
            raise op.make_error(
                f"expected one operand and {count} results, got {len(op.operands)} and {len(op.results)}"
            )

    body = Block(op.result.type for op in replicated + packed)
    mapping = dict(zip((op.result for op in replicated + packed), body.arguments, strict=True))
    with insert_into(body, location=metadata.location):
        for op in members:
            copy = insert_op(op.clone(mapping))
            copy.attributes = {key: value for key, value in copy.attributes.items() if key not in _CLUSTER_ATTRIBUTES}
        create_op("tf_device.return", [mapping.get(op.operands[0], op.operands[0]) for op in outputs], ())
    operands = [[x for op in group for x in op.operands] for group in (replicated, packed)]
    attributes = {"n": count, "operandSegmentSizes": Numbers(map(len, operands)).with_format("array<i32: {}>")}
    results = [result for op in outputs for result in op.results]
    replicate = Operation("tf_device.replicate", operands[0] + operands[1], [x.type for x in results], attributes,
                          [Region(body)], metadata.location)  # fmt: skip
    for old, new in zip(results, replicate.results, strict=True):
        old.replace_uses(new)
    _replace_ops(replicate, block, {*inputs, *members, *outputs})


def _get_producers(op: Operation) -> set[Operation | None]:
    return {value.op for inner in op.walk() for value in inner.operands}


def _collect_cluster(block: Block, name: str, count: int) -> tuple[list[Operation], list[Operation], list[Operation]]:
    """Returns the replicated inputs, the ops and the replicated outputs of the cluster `name`.

    Rewrites drop cluster attributes, so an op without one is a member if it uses a value of the cluster. A replicated
    input whose users have no cluster attribute is assigned to the first cluster with its number of replicas.
    """
    inside: dict[Operation, None] = {}
    outputs = []
    for op in block:
        uses_cluster_value = not _get_producers(op).isdisjoint(inside)
        if op.name == INPUT:
            cluster_names = {_get_cluster_name(user) for result in op.results for user in result.users} - {None}
            if name in cluster_names or (
                not cluster_names and (len(op.operands) == count or op.attributes.get("is_packed"))
            ):
                inside[op] = None
        elif op.name == OUTPUT:
            outputs += [op] * (uses_cluster_value or any(x.op and _get_cluster_name(x.op) == name for x in op.operands))
        elif uses_cluster_value and (op is block.last or _get_cluster_name(op) not in (None, name)):
            raise op.make_error(f"it uses a value of the cluster {name} without a TPUReplicatedOutput")
        elif uses_cluster_value or (_get_cluster_name(op) == name and Trait.CONSTANT not in op.definition.traits):
            inside[op] = None
    return [op for op in inside if op.name == INPUT], [op for op in inside if op.name != INPUT], outputs


def _replace_ops(new: Operation, block: Block, old: set[Operation]) -> None:
    """Inserts `new` at the last op of `old`, erases `old`, and moves earlier ops that depend on `new` after it."""
    ops = list(block)
    end = max(index for index, op in enumerate(ops) if op in old)
    block.insert(new, following := ops[end].next)
    moved: set[Operation | None] = {new}
    for op in ops[: end + 1]:
        if op in old:
            op.erase()
        elif not moved.isdisjoint(_get_producers(op)):
            moved.add(block.insert(op, following))
    if not moved.isdisjoint(_get_producers(new)):
        raise new.make_error("the cluster depends on its own outputs")


def unroll_replicas(module: Operation) -> None:
    for op in reversed([op for op in module.walk() if op.name in (*_GROUPING, "tf_device.replicate")]):
        if len(op.regions) != 1 or len(op.regions[0].blocks) != 1 or op.body.last is None:
            raise op.make_error("it needs one region of one block")
        with insert_before(op), op.locate_errors():
            results = _inline_group(op) if op.name in _GROUPING else _unroll_replicate(op)
            require(len(results) == len(op.results), f"it has {len(op.results)} results, but yields {len(results)}")
            op.replace(results)


def _inline_group(group: Operation) -> list[Value]:
    require(not group.body.arguments, f"its region must have no arguments, got {len(group.body.arguments)}")
    return inline_block(group.body, ())


def _unroll_replicate(replicate: Operation) -> list[Value]:
    """Interleaves the replicas op by op, so that all operands of a collective are defined before it."""
    count, body, operands = replicate["n"], replicate.body, replicate.operands
    require(INTEGER.accepts(count), f"the attribute n must be an integer, got {count!r:.80}")
    if not 0 < count <= MAX_REPLICAS:
        raise replicate.make_unsupported_error(f"a number of replicas outside 1 to {MAX_REPLICAS}")
    segments = replicate.attributes.get("operandSegmentSizes", (len(operands),))
    require(INTEGERS.accepts(segments) and segments, f"operandSegmentSizes must list integers, got {segments!r:.80}")
    replicated_count = segments[0]
    require(
        0 <= replicated_count <= len(operands)
        and not replicated_count % count
        and replicated_count // count + len(operands) - replicated_count == len(body.arguments),
        f"{len(operands)} operands, {replicated_count} of them for {count} replicas, "
        f"do not match {len(body.arguments)} arguments",
    )
    copies = [
        dict(zip(body.arguments, operands[n:replicated_count:count] + operands[replicated_count:], strict=True))
        for n in range(count)
    ]
    for op in list(body)[:-1]:
        for replica, mapping in enumerate(copies):
            if op.name == "tf.XlaReplicaId":
                mapping[op.result] = build_value("tf.Const", type=op.result.type, value=np.array(replica, np.int32))
            elif op.name == "tf.CrossReplicaSum":
                terms = [
                    copies[other].get(op.operands[0], op.operands[0])
                    for other in _get_replica_group(op, replica, count)
                ]
                mapping[op.result] = build_value("tf.AddN", *terms, type=op.result.type)
            else:
                insert_op(op.clone(mapping))
    return [mapping.get(value, value) for value in body.terminator.operands for mapping in copies]


def _get_replica_group(op: Operation, replica: int, count: int) -> Sequence[int]:
    groups = op.operands[1].constant
    if groups is None or groups.ndim != 2 or sorted(groups.flat) != list(range(count)):
        raise op.make_error(f"its groups must be a constant that lists each of the {count} replicas once")
    return next(group for group in groups.tolist() if replica in group)  # type: ignore[no-any-return]

"""Custom assembly formats of Shardy (`sdy`), whose ops describe how JAX shards tensors over a device mesh."""

from tensorkiln.formats.mlir.assembly_formats.builtin import Reader
from tensorkiln.formats.mlir.attributes import Verbatim
from tensorkiln.formats.mlir.op_parser import OperationState, OpParser


def read_mesh(p: OpParser, op: OperationState) -> None:
    op.attributes["sym_name"] = p.parse_symbol().name
    p.expect("=")
    op.attributes["mesh"] = Verbatim("#sdy.mesh" + p.parse_verbatim())
    p.parse_attributes(op)


def read_sharding(p: OpParser, op: OperationState) -> None:
    op.operands = [p.parse_operand()]
    op.attributes["sharding"] = Verbatim("#sdy.sharding" + p.parse_verbatim())
    p.parse_attributes(op)
    p.expect(":")
    op.types = [p.parse_type()]
    p.check_types(op.operands, op.types)


def read_sharding_group(p: OpParser, op: OperationState) -> None:
    op.operands = [p.parse_operand()]
    p.expect("group_id", "=")
    op.attributes["group_id"] = p.parse_integer()
    p.parse_attributes(op)
    p.expect(":")
    p.check_types(op.operands, [p.parse_type()])


READERS: dict[str, Reader] = {
    "sdy.mesh": read_mesh,
    "sdy.reshard": read_sharding,
    "sdy.sharding_constraint": read_sharding,
    "sdy.sharding_group": read_sharding_group,
}

"""Kernels whose accesses depend on data, or that apply an arbitrary region."""

from collections.abc import Callable, Sequence

from tensorkiln.backends.cpu.irregular import indexing, reduction, sorting, windows
from tensorkiln.backends.cpu.kernel import CpuKernel
from tensorkiln.codegen.fusion.outlining import DispatchRegion
from tensorkiln.ir import Operation, Value

# By generator name: (kernel, op, pointers to its dense operands, pointers to its dense results).
GENERATORS: dict[str, Callable[[CpuKernel, Operation, Sequence[Value], Sequence[Value]], None]] = {
    "gather": indexing.emit_gather,
    "scatter": indexing.emit_scatter,
    "sort": sorting.emit_sort,
    "reduce": reduction.emit_reduce,
    "reduce_window": windows.emit_reduce_window,
    "select_and_scatter": windows.emit_select_and_scatter,
}


def emit_kernel(kernel: CpuKernel, dispatch: Operation) -> None:
    region = DispatchRegion(dispatch)
    op = region.get_root()
    operands = [region.get_view(operand) for operand in op.operands]
    if op.name == "stablehlo.gather":
        kernel.sampled.add(operands[0].buffer)
    pointers = [kernel.get_pointer(view) for view in operands], [kernel.get_pointer(view) for _, view in region.outputs]
    GENERATORS[dispatch["generator"]](kernel, op, *pointers)

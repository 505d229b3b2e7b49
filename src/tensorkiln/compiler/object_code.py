"""Object code for a program and its runtime: as one object, or as several that LLVM compiles in parallel."""

import ctypes
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from llvmlite import binding

from tensorkiln.codegen import llvm
from tensorkiln.codegen.backend import Backend
from tensorkiln.codegen.program import Program
from tensorkiln.codegen.runtime.definitions import Definition
from tensorkiln.compiler.pass_manager import run_pipeline
from tensorkiln.compiler.pass_table import build_selection_pipeline
from tensorkiln.dialects import func
from tensorkiln.ir import Operation
from tensorkiln.loader.host import get_default_thread_count

# Partitions do not depend on the host, so neither does a library's content. Each has a fixed setup cost in LLVM.
_MIN_PARTITION_OPS, _MAX_PARTITIONS = 3000, 16


def _lower_to_llvm(code: Operation, backend: Backend) -> Any:
    """Selects instructions in `code`, in place, and returns LLVM's module."""
    run_pipeline(code, build_selection_pipeline(backend))
    return llvm.create_llvm_module(code, backend.target)


def emit_assembly(program: Program) -> str:
    return str(llvm.create_target_machine(program.target).emit_assembly(_lower_to_llvm(program.code, program.backend)))


def _link_definitions(module: Any, definitions: Sequence[Definition]) -> None:
    for name, text in definitions:
        module.link_in(binding.parse_assembly(text, module._context))
        (defined,) = (value for value in (*module.functions, *module.global_variables) if value.name == name)
        defined.linkage = "internal"


def emit_single_object(program: Program, definitions: Sequence[Definition] = ()) -> bytes:
    module = _lower_to_llvm(program.code, program.backend)
    _link_definitions(module, definitions)
    return bytes(llvm.create_target_machine(program.target).emit_object(module))


def emit_partitioned_objects(program: Program, definitions: Sequence[Definition]) -> list[bytes]:
    """Internal symbols get hidden visibility, so that the partitions can reference each other."""
    threads, emitted = ThreadPoolExecutor(get_default_thread_count()), list[Future[bytes]]()
    try:
        for functions in _partition_functions(list(program.code.body)):
            partition = func.create_module()
            for function in functions:
                partition.body.insert(function)
            module = _lower_to_llvm(partition, program.backend)
            for function in partition.body:
                program.code.body.insert(function)
            _link_definitions(module, () if emitted else definitions)
            for value in (*module.functions, *module.global_variables):
                if value.linkage == binding.Linkage.internal:
                    value.linkage, value.visibility = "external", "hidden"
            emitted.append(threads.submit(_emit_unlocked, llvm.create_target_machine(program.target), module))
        return [future.result() for future in emitted]
    finally:
        threads.shutdown(cancel_futures=True)


def _partition_functions(functions: list[Operation]) -> Iterator[list[Operation]]:
    """Yields the largest functions first, to balance the load across threads."""
    sizes = {function: sum(1 for _ in function.walk()) for function in functions}
    target_size = max(_MIN_PARTITION_OPS, sum(sizes.values()) // _MAX_PARTITIONS)
    partition, size = [], 0
    for function in sorted(functions, key=lambda function: -sizes[function]):
        partition.append(function)
        if (size := size + sizes[function]) >= target_size:
            yield partition
            partition, size = [], 0
    if partition:
        yield partition


def _emit_unlocked(machine: Any, module: Any) -> bytes:
    """`emit_object` without llvmlite's global lock, which a module with its own context does not need."""
    library = binding.ffi.lib
    with binding.ffi.OutputString() as error:
        buffer = library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)

"""The part of the runtime that entry points call. A program gets only what it uses."""

from dataclasses import dataclass, field

from tensorkiln.codegen.program import CONSTANTS, Blob, Program
from tensorkiln.codegen.runtime import pool, tracer
from tensorkiln.codegen.runtime.definitions import Definition
from tensorkiln.codegen.runtime.system import Hosted, get_system
from tensorkiln.loader.abi import compute_scratch_stride


@dataclass
class Runtime:
    """The blobs and definitions that the linker must add to a program."""

    has_pool: bool
    blobs: dict[str, Blob]
    definitions: list[Definition] = field(default_factory=list)


def add_core(program: Program, export_pool: bool) -> Runtime:
    code, system, stride = program.code, get_system(program.target), compute_scratch_stride(program.scratch_bytes)
    called = {op["callee"] for op in code.body.walk() if op.name == "k.call"}
    is_parallel, is_traced = "parallel" in called, "trace" in called
    if not isinstance(system, Hosted):
        pool.define_serial(code, system, "parallel")
    elif is_parallel:
        pool.define_pool(code, system, tracer.UNTRACED_PARALLEL if is_traced else "parallel", stride, export_pool)
    if isinstance(system, Hosted) and is_traced:
        tracer.define_trace(code, system)
        if is_parallel:
            tracer.define_parallel(code, system, stride)
    return Runtime(is_parallel and isinstance(system, Hosted), {CONSTANTS: program.constants})

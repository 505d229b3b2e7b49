"""From StableHLO with static shapes to a program of kernels."""

from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.backends.cpu.targets import CpuTarget
from tensorkiln.codegen.program import Program
from tensorkiln.compiler import pass_table
from tensorkiln.compiler.pass_manager import run_pipeline
from tensorkiln.ir import Operation


def generate_program(module: Operation, target: CpuTarget, profile: bool = False) -> Program:
    """Consumes `module`. With `profile`, the entry points report each launch to the tracer."""
    backend = CpuBackend(target)
    run_pipeline(module, pass_table.DECOMPOSE_STABLEHLO)
    run_pipeline(module, pass_table.build_cpu_optimization_pipeline(target))
    run_pipeline(module, pass_table.build_dispatch_pipeline(backend, profile))
    return Program.from_module(module, backend)

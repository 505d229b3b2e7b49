"""Running passes on, and compiling, modules that tests build in memory."""

from tensorkiln.compiler.pass_manager import run_pipeline
from tensorkiln.compiler.pass_table import get_pass
from tensorkiln.engine import Engine


def run_passes(module, names):
    run_pipeline(module, map(get_pass, names))


def compile_module(module, threads=None):
    """Compiles a lowered module with one public function. The result maps arrays to arrays."""
    return Engine(module, threads).build_executable(module)

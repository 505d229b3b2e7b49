"""From a lowered module to a library that `loader` can call on this machine."""

from tensorkiln.backends.cpu import targets
from tensorkiln.codegen.program import Blob, Program
from tensorkiln.codegen.runtime import python_api
from tensorkiln.compiler import artifacts
from tensorkiln.compiler.code_generation import generate_program
from tensorkiln.compiler.lengths import check_lengths_first, extent_formulas
from tensorkiln.compiler.pass_manager import measure_phase
from tensorkiln.compiler.signatures import get_signature
from tensorkiln.dialects import func
from tensorkiln.errors import UnsupportedError
from tensorkiln.ir import Operation
from tensorkiln.ir.limits import get_memory_limit
from tensorkiln.loader.abi import LaunchData, LibraryMetadata
from tensorkiln.loader.memory import Array, allocate_aligned
from tensorkiln.loader.requests import CompiledLibrary


def build_library(module: Operation, target: targets.CpuTarget | None, profile: bool, suffix: str) -> CompiledLibrary:
    """Consumes `module`, which has one public function."""
    (function,) = func.get_entry_points(module).values()
    signature, extents = get_signature(function), function.attributes.get("tk.extents", ())
    check_lengths_first(function)
    lengths, formulas = function.attributes.get("tk.lengths", ()), extent_formulas(function)
    program = generate_program(module, target or targets.detect_host_target(), profile)

    tensor_bytes = sum(info.nbytes for infos in signature for info in infos)
    if (
        required_bytes := tensor_bytes + program.arena_bytes + program.weights.size + program.state.size
    ) > get_memory_limit():
        raise UnsupportedError(f"the model needs {required_bytes / 2**30:.1f} GiB, which exceeds the memory limit")

    runtime = python_api.add_runtime(program)
    metadata: LibraryMetadata = {
        "signature": signature.to_metadata(),
        "extents": extents,
        "lengths": lengths,
        "formulas": formulas,
        "exports": artifacts.get_exports(program),
        "errors": program.errors,
        "arena_bytes": program.arena_bytes,
        "scratch_bytes": program.scratch_bytes,
        "variables": program.get_variables(),
        "launches": _describe_launches(program) if profile else [],
        "allocations": [
            (allocation.size, allocation.first, allocation.last) for allocation in program.allocations if profile
        ],
    }
    with measure_phase("llvm and link"):
        code = artifacts.EMITTERS[suffix](program, runtime, "")
    return CompiledLibrary(code, metadata, _join_blob(program.weights, program), _join_blob(program.state, program))


def _describe_launches(program: Program) -> list[LaunchData]:
    return [
        {
            "kernel": launch.kernel,
            "description": launch.description,
            "location": str(launch.location),
            "multiplies": launch.multiplies,
            "bytes": int(launch.bytes),
            "multiplies_per_cycle": launch.multiplies_per_cycle,
        }
        for launch in program.launches
    ]


def _join_blob(blob: Blob, program: Program) -> Array:
    data, offset = allocate_aligned(blob.size), 0
    for chunk in blob.iterate_chunks(program.target):
        data.data[offset : offset + len(chunk)] = chunk
        offset += len(chunk)
    return data

"""From kernel functions to machine code. LLVM allocates registers and encodes instructions; its middle end, which
doubles compile time and does not speed up such code, never runs."""

import functools
from typing import Any

from llvmlite import binding

from tensorkiln.codegen.llvm_text import format_module
from tensorkiln.codegen.target import Target
from tensorkiln.ir import Operation


@functools.cache
def _initialize_llvm() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()


def create_target_machine(target: Target) -> Any:
    _initialize_llvm()
    family = target.family
    features = [f"-{name}" for name in family.implied_features.split()] + [
        f"+{name}" for name in sorted(target.features)
    ]
    return binding.Target.from_triple(target.triple).create_target_machine(
        family.baseline or target.cpu,
        ",".join(features),
        opt=2,
        reloc="pic",
        codemodel=family.code_model,
        abiname=family.abi,
    )


def create_llvm_module(code: Operation, target: Target) -> Any:
    """Returns LLVM's module for kernel functions whose instructions have been selected."""
    module = binding.parse_assembly(format_module(code, target), binding.create_context())
    module.data_layout = str(create_target_machine(target).target_data)
    module.verify()
    return module

"""Each CPU's selection rules must emit its performance-critical instructions."""

import re

import numpy as np
import pytest
from support.arrays import generate_sample
from support.modules import build_module

from tensorkiln.backends.cpu import targets
from tensorkiln.compiler import code_generation
from tensorkiln.compiler.object_code import emit_assembly
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir.types import I8, I32

RNG = np.random.default_rng(0)


def build_float_layer(x):
    return hlo.maximum(hlo.dot(x, hlo.constant(generate_sample(RNG, (64, 64))), ([1], [0])), 0)


def build_int8_layer(x):
    accumulators = hlo.dot(
        x, hlo.constant(generate_sample(RNG, (64, 64), np.int8)), ([1], [0]), result_element=I32, zero_points=(5, 0)
    )
    return hlo.convert(hlo.clamp(hlo.requantize(accumulators, 1_500_000_000, -9), -128, 127), I8)


def build_lookup(x):
    return hlo.lookup(x, generate_sample(RNG, 256, np.int8))


@pytest.mark.parametrize(
    ("name", "cpu", "body", "instructions"),
    [
        ("x86_64-linux", "haswell", build_float_layer, [r"vfmadd231ps.*ymm", "vmaxps"]),
        ("x86_64-linux", "haswell", build_int8_layer, [r"vpmaddwd.*ymm"]),
        ("x86_64-linux", "haswell", build_lookup, ["vpshufb"]),
        ("x86_64-linux", "alderlake", build_int8_layer, [r"\{vex\}\s+vpdpbusd.*ymm"]),
        ("x86_64-linux", "skylake-avx512", build_int8_layer, [r"vpmaddwd.*zmm"]),
        ("x86_64-linux", "cascadelake", build_int8_layer, [r"vpdpbusd.*zmm"]),
        ("x86_64-linux", "znver4", build_float_layer, [r"vfmadd231ps.*zmm"]),
        ("x86_64-linux", "znver4", build_lookup, [r"vperm[it]2b"]),
        ("aarch64-linux", "cortex-a53", build_float_layer, [r"fmla\s+v", r"fmax\s+v"]),
        ("aarch64-linux", "cortex-a53", build_int8_layer, [r"smull|smlal"]),
        ("aarch64-linux", "cortex-a76", build_int8_layer, ["sdot"]),
        ("aarch64-linux", "cortex-a76", build_lookup, ["tbx"]),
        ("armv7-linux", "cortex-a7", build_int8_layer, [r"vmlal|vmull|vmla\.i32"]),
        ("ppc64le-linux", "pwr8", build_float_layer, ["xvmadd"]),
        ("s390x-linux", "z14", build_float_layer, ["vfmasb"]),
    ],
)
def test_instructions(name, cpu, body, instructions):
    target = targets.get_target(name, cpu)
    module = build_module(body, generate_sample(RNG, (12, 64), np.float32 if body is build_float_layer else np.int8))
    program = code_generation.generate_program(module, target)
    program.code.body.last.attributes["exported"] = True
    assembly = emit_assembly(program)
    for instruction in instructions:
        assert re.search(instruction, assembly), instruction

"""Compiling models to C libraries."""

import re

import numpy as np
import pytest
from support.c_programs import TOOLCHAINS, run_c
from support.models import ACCUMULATE, CHECKED, DIGITS_MODEL, EXAMPLES, FILL, SUBTRACT, WHERE

import tensorkiln
from tensorkiln.backends.cpu.targets import TARGETS

EXAMPLE = (EXAMPLES / "classify.c").read_text()
PRINT_ALL = 'for (int i = 0; i < 10; i++) printf("%a ", probabilities[i]);\n  int best = 0;'


def test_the_example_classifies_its_digit(tmp_path):
    library = tensorkiln.compile(DIGITS_MODEL, tmp_path / "digits.so")
    first = library.read_bytes()
    assert run_c(tmp_path, EXAMPLE, [library]).startswith(b"3 (probability ")
    assert tensorkiln.compile(DIGITS_MODEL.read_bytes(), library).read_bytes() == first


@pytest.mark.parametrize(
    ("target", "cpu"),
    [
        *((target, None) for target in TOOLCHAINS),
        ("aarch64-linux", "neoverse-v2"),
        ("armv7-linux", "cortex-a9"),
        ("ppc64le-linux", "pwr9"),
        ("s390x-linux", "z14"),
        ("s390x-linux", "zEC12"),
    ],
)
def test_quantized_results_are_bit_exact_on_every_target(tmp_path, target, cpu):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    oracle = litert.Interpreter(str(DIGITS_MODEL), experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF)
    image = np.random.default_rng(1).integers(0, 9, (1, 8, 8, 1))
    expected = oracle.get_signature_runner()(image=image.astype(np.float32))["probabilities"]
    source = re.sub(r"= \{\n.*?\};", f"= {{{str(image.ravel().tolist())[1:-1]}}};", EXAMPLE, count=1, flags=re.DOTALL)
    source = source.replace("int best = 0;", PRINT_ALL).replace("create(1)", "create(2)")
    printed = run_c(tmp_path, source, [tensorkiln.compile(DIGITS_MODEL, tmp_path / "digits.so", target, cpu)], target)
    assert [float.fromhex(token) for token in printed.decode().split()[:10]] == expected.ravel().tolist()


@pytest.mark.parametrize("target", sorted(set(TARGETS) - set(TOOLCHAINS)))
def test_other_targets_compile_to_an_object_file(tmp_path, target):
    assert b"digits_run" in tensorkiln.compile(DIGITS_MODEL, tmp_path / "digits.o", target).read_bytes()


def test_signatures_share_a_context(tmp_path):
    library = tensorkiln.compile(ACCUMULATE, tmp_path / "sum.a", shapes={"x": [2]})
    source = """
    #include <stdio.h>
    #include "sum.h"
    int main(void) {
      SUM_INPUT_0_TYPE x[SUM_INPUT_0_ELEMENTS] = {1, 2};
      SUM_PEEK_OUTPUT_0_TYPE total;
      const void *in[] = {x};
      void *out[] = {&total};
      sum_context *context = sum_create(1);
      sum_run(context, in, out), sum_run_main(context, in, out), total = 0, sum_run_peek(context, 0, out);
      printf("%d %s", total, SUM_PEEK_SIGNATURE);
      sum_reset(context), sum_run_peek(context, 0, out);
      printf(" %d", total);
    }"""
    assert run_c(tmp_path, source, [library]) == b"16 peek 10"


def test_names_and_messages_are_escaped(tmp_path):
    model = CHECKED.replace(b"tensor<i1> {", rb'tensor<i1> attributes {tk.inputs = ["*/\"\n#error ??/\\"]} {', 1)
    source = """
    #include <stdio.h>
    #include "2nd model.h"
    int main(void) {
      uint8_t no = 0, result;
      const void *in[] = {&no};
      void *out[] = {&result};
      int code = model_2nd_model_run(model_2nd_model_create(1), in, out);
      printf("%s|%s", MODEL_2ND_MODEL_INPUT_0_NAME, model_2nd_model_error(code));
    }"""
    name, message = run_c(tmp_path, source, [tensorkiln.compile(model, tmp_path / "2nd model.so")]).split(b"|")
    assert name == b'*/"\n#error ??/\\'
    assert b'it is not */ "ok"' in message


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.so", {"target": "vax-linux"}, "there is no target 'vax-linux'; choose from x86_64-linux"),
        ("m.so", {"target": "aarch64-linux", "cpu": "znver3"}, "has no CPU 'znver3'"),
        ("m.so", {"target": "x86_64-macos"}, "must end in .o"),
        ("m.dll", {"target": "s390x-linux"}, "must end in .so or .a or .o"),
        ("m.o", {}, "the input 'a' has the shape [?,3]; give its extents, as in --shape a=1,3"),
    ],
)
def test_an_error_writes_no_file(tmp_path, name, options, message):
    with pytest.raises(tensorkiln.Error, match=re.escape(message)):
        tensorkiln.compile(SUBTRACT, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_a_run_time_extent_is_an_extra_output(tmp_path):
    source = """
    #include <stdio.h>
    #include "where.h"
    int main(void) {
      uint8_t mask[] = {0, 1, 0, 1};
      WHERE_OUTPUT_0_TYPE indices[WHERE_OUTPUT_0_ELEMENTS];
      WHERE_OUTPUT_1_TYPE count;
      const void *in[] = {mask};
      void *out[WHERE_OUTPUTS] = {indices};
      out[WHERE_OUTPUT_0_EXTENT_0_OUTPUT] = &count;
      where_run(where_create(1), in, out);
      for (int i = 0; i < count; i++) printf("%d", (int)indices[i]);
    }"""
    assert run_c(tmp_path, source, [tensorkiln.compile(WHERE, tmp_path / "where.so", shapes={"arg0": [4]})]) == b"13"


def test_a_value_dependent_shape_is_rejected(tmp_path):
    with pytest.raises(tensorkiln.UnsupportedError, match="the value of the input 'arg0'"):
        tensorkiln.compile(FILL, tmp_path / "fill.o")

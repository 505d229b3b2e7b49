"""Building small StableHLO functions, and running them in the evaluator or as native code."""

import numpy as np

from support.compiling import compile_module
from support.modules import build_module
from tensorkiln import evaluate
from tensorkiln.compiler import pass_manager, pass_table
from tensorkiln.dialects import func
from tensorkiln.ir import verify


def get_main(module):
    return func.get_functions(module)["main"]


def build_and_evaluate(build, *arrays):
    return evaluate.call_function(get_main(build_module(build, *arrays)), arrays)


def expand_and_evaluate(module, *arrays):
    """Complex arguments and results stay complex for the caller."""
    elements = [result.element for result in get_main(module).body.terminator.operands]
    pass_manager.run_pipeline(module, pass_table.DECOMPOSE_STABLEHLO)
    verify(module)
    results = evaluate.call_function(
        get_main(module), [np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x for x in arrays]
    )
    return [
        x.view(element.dtype)[..., 0] if getattr(element, "kind", "") == "c" else x
        for x, element in zip(results, elements, strict=True)
    ]


def build_and_expand(build, *arrays):
    return expand_and_evaluate(build_module(build, *arrays), *arrays)


def build_and_run(build, *arrays):
    return list(compile_module(build_module(build, *arrays), threads=1)(arrays))


def generate_exact_sample(random, shape, element):
    """Floats are small multiples of a quarter, so that their sums do not depend on the order."""
    if element.kind == "c":
        return np.asarray(random.normal(size=shape) + 1j * random.normal(size=shape)).astype(element.dtype)
    if element.is_float:
        return np.asarray(random.integers(-12, 13, shape) / 4).astype(element.dtype)
    low, high = element.limits
    return np.asarray(random.integers(low, high, shape, np.int64 if low else np.uint64, True)).astype(element.dtype)


def compute_ulp_distance(actual, expected):
    """Returns the maximum distance in ULPs. NaN positions must match, and zeros of opposite sign differ."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        is_number = expected == expected
        np.testing.assert_array_equal(actual == actual, is_number)
    actual_order, expected_order = (
        evaluate.elementwise.to_total_order(x[is_number]).astype(np.int64) for x in (actual, expected)
    )
    return int(
        (np.maximum(actual_order, expected_order) - np.minimum(actual_order, expected_order))
        .view(np.uint64)
        .max(initial=0)
    )

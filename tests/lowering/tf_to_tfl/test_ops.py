"""Every op against TensorFlow's recorded result, through each lowering pipeline from `tf` to StableHLO."""

import numpy as np
import pytest
from support.compiling import run_passes
from support.op_mutation import check_mutations, try_compile
from support.tf_cases import CASES, RECORDING

from tensorkiln import convert, evaluate
from tensorkiln.compiler import lowering
from tensorkiln.dialects import func, tf
from tensorkiln.dialects.tf import state_ops
from tensorkiln.formats.mlir.printer import print_op
from tensorkiln.ir import create_op, verify
from tensorkiln.ir.types import Tensor, get_scalar_type, get_tensor_type
from tensorkiln.ir.verify import are_compatible
from tensorkiln.lowering import tf_to_stablehlo
from tensorkiln.lowering.tf_to_tfl.inference import build_typed_op, infer_result_types

RECORDED = {}
with np.load(RECORDING) as arrays:
    for key in arrays:
        name, index = key.split("/")
        RECORDED.setdefault(name, {})[index] = arrays[key]

SHAPE_MODES = {
    "static": lambda shape: shape,
    "dynamic": lambda shape: (None,) * len(shape),
    "unranked": lambda shape: None,
}
# Results that TensorFlow leaves uninitialized.
INITIALIZED_RESULT_COUNTS = {"FusedBatchNormV3": 5, "FusedBatchNormGrad": 3, "FusedBatchNormGradV2": 3}


def get_expected_results(name):
    results = [array for index, array in RECORDED[name].items() if index != "again"]
    return results, INITIALIZED_RESULT_COUNTS.get(CASES[name].op, len(results))


def build_case_module(name, shape_mode):
    """Return a module that calls the op of case `name`, the op, and the call's arguments."""
    case, (results, compared_count) = CASES[name], get_expected_results(name)
    operands = [x for group in case.operands for x in (group if isinstance(group, list) else [group])]
    arguments = [x.array for x in operands if not x.is_constant]
    attributes = {
        key: get_scalar_type(value) if isinstance(value, type) else tuple(value) if isinstance(value, list) else value
        for key, value in case.attributes.items()
    }

    def build_body(*parameters):
        remaining_parameters = iter(parameters)
        values = [
            build_typed_op("tf.Const", value=x.array) if x.is_constant else next(remaining_parameters) for x in operands
        ]
        types = [Tensor(None, get_scalar_type(result.dtype)) for result in results]
        return create_op(f"tf.{case.op}", values, types, attributes).results[:compared_count]

    module = func.create_module()
    types = [Tensor(SHAPE_MODES[shape_mode](x.shape), get_scalar_type(x.dtype)) for x in arguments]
    return module, func.define_function(module, "main", types, build_body).body.terminator.previous, arguments


def assert_close(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "fc":
        tolerance = 2e-3 if expected.dtype == np.float16 else 2e-5
        # A sum's error scales with its terms, so only finite, nonempty results get a scaled absolute tolerance.
        is_finite = expected.size and np.isfinite(expected).all()
        absolute_tolerance = tolerance * min(np.abs(expected).max(), 10) if is_finite else 1e-37
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=absolute_tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


def evaluate_module(module, arguments, state):
    (function,) = func.get_entry_points(module).values()
    results = evaluate.call_function(function, arguments, state)
    for index, axis, scalar in function.attributes.get("tk.extents", ()):
        results[index] = results[index].take(range(results[scalar]), axis)
    return results


def check_case(name, shape_mode, legalization):
    module, _, arguments = build_case_module(name, shape_mode)
    results, compared_count = get_expected_results(name)
    run_passes(module, [legalization])
    verify(module)
    declared_types = func.get_functions(module)["main"]["function_type"].results
    assert all(map(are_compatible, declared_types, map(get_tensor_type, results))), declared_types
    lowering.lower_module(module, shapes={f"arg{index}": x.shape for index, x in enumerate(arguments)})
    run_passes(module, ["chlo-expand"])
    verify(module)
    state = {}
    for actual, expected in zip(
        evaluate_module(module, arguments, state)[:compared_count], results[:compared_count], strict=True
    ):
        assert_close(actual, expected)
    if "again" in RECORDED[name] and legalization == "tf-lower":
        assert_close(evaluate_module(module, arguments, state)[0], RECORDED[name]["again"])


@pytest.mark.parametrize("shape_mode", SHAPE_MODES)
@pytest.mark.parametrize("name", CASES)
def test_an_op_matches_tensorflow(name, shape_mode):
    check_case(name, shape_mode, "tf-lower")


@pytest.mark.parametrize("name", CASES)
def test_the_portable_lowering_matches_tensorflow(name):
    check_case(name, "static", "tfl-legalize-tf")


# Cases whose lowering is constrained by what LiteRT's kernels support.
LITERT_CASES = """Atan2-0 Angle-0 Complex-0 Exp-2 IRFFT-2 FFT2D-0 AudioSpectrogram-0 Mfcc-0 Einsum-0 Einsum-1
    ReverseV2-0 StridedSlice-1 StridedSlice-2 TensorScatterUpdate-0 Conv2DBackpropInput-2 AvgPool3D-0 BlockLSTM-0
    NonMaxSuppressionV5-1 CombinedNonMaxSuppression-0 FakeQuantWithMinMaxArgs-1 RandomStandardNormal-1
    DenseBincount-1 DynamicPartition-0 MatrixSolve-0 Cholesky-0 MatrixTriangularSolve-0"""


@pytest.mark.parametrize("name", LITERT_CASES.split())
def test_stock_litert_runs_the_portable_lowering(name):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    module, _, arguments = build_case_module(name, "static")
    content = convert(print_op(module).encode(), check=False)
    interpreter = litert.Interpreter(model_content=content, experimental_op_resolver_type=litert.OpResolverType.BUILTIN)
    results = interpreter.get_signature_runner()(**{f"arg{index}": x for index, x in enumerate(arguments)})
    for index, expected in enumerate(get_expected_results(name)[0]):
        assert_close(results[f"output_{index}"], expected)


# The ops whose results have a first dimension that depends on the data, and the indices of those results.
DYNAMIC_RESULTS = {
    "Where": [0],
    "Unique": [0],
    "UniqueWithCounts": [0, 2],
    "DynamicPartition": [0, 1, 2, 3],
    "NonMaxSuppressionV2": [0],
    "NonMaxSuppressionV3": [0],
    "NonMaxSuppressionV4": [0],
    "NonMaxSuppressionV5": [0, 1],
}


def get_expected_types(name):
    case, (results, compared_count) = CASES[name], get_expected_results(name)
    types = [get_tensor_type(result) for result in results[:compared_count]]
    for index in () if case.attributes.get("pad_to_max_output_size") else DYNAMIC_RESULTS.get(case.op, ()):
        types[index] = Tensor((None, *types[index].shape[1:]), types[index].element)
    return types


def test_inference_matches_tensorflow_and_does_not_modify_the_module():
    for name in CASES:
        (module, op, _), expected = build_case_module(name, "static"), get_expected_types(name)
        ops, actual = list(module.walk()), infer_result_types(op)
        assert actual is not None and actual[: len(expected)] == expected, name
        assert list(module.walk()) == ops
        assert all(list(operand.users) == [op] for operand in op.operands), name


@pytest.mark.parametrize("name", CASES)
def test_a_mutated_op_lowers_or_is_rejected(name):
    module = build_case_module(name, "static")[0]
    assert try_compile(module.clone({}))
    check_mutations(module, name, default_count=2)


def test_the_op_table_result_types_match_tensorflow():
    for name in CASES:
        _, op, _ = build_case_module(name, "static")
        derived = {"T": op.results[0].element, "N": len(op.results)}
        table_results = tf.infer_results(op.name, {**derived, **op.attributes}, [x.element for x in op.operands])
        assert [element for _, element in table_results] == [result.element for result in op.results], name


def test_every_declared_op_has_a_rule():
    assert [name for name in tf.RESULTS if name not in tf_to_stablehlo.RULES and name not in state_ops.DECLARED] == []

"""Running a model before and after its conversion, and comparing the results."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tensorkiln.backends.cpu import targets
from tensorkiln.dialects import func
from tensorkiln.engine import Engine
from tensorkiln.errors import Error, InputError, UnsupportedError
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.limits import check_tensor
from tensorkiln.ir.types import Array, Quantized, Shape, Type, tensor
from tensorkiln.lowering.tfl_to_stablehlo.common import LITERT_MARKER
from tensorkiln.quantization.data import Call
from tensorkiln.quantization.ranges import dequantize_array, quantize_array

FLOAT_TOLERANCE = 1e-3  # of an output's largest magnitude
SENSITIVITY_MARGIN = 8
MAX_CALLS = 100
FAST_COMPILE_REGISTERS = 6
SEEDED_CALLS = 2  # the second call detects lost state

# Candidate sizes for an input's dynamic dimensions: (first axis, other axes), tried in order.
CANDIDATE_EXTENTS = (
    (2, 7),
    (1, 32),
    (1, 224),
    (1, 256),
    (1, 16000),
    *((n, n) for n in (1, 2, 3, 4, 5, 6, 8, 10, 12, 16)),
)
MAX_DYNAMIC_ELEMENTS = 1 << 18  # limit on the product of an input's dynamic dimensions


def create_runnable(engine: Engine, key: str) -> Callable[[Sequence[Array]], Sequence[Array]]:
    def run_entry_point(inputs: Sequence[Array]) -> Sequence[Array]:
        arrays = [np.asarray(array, order="C") for array in inputs]
        return engine.specialize(engine.create_request(key, [array.shape for array in arrays], arrays))(arrays)

    return run_entry_point


def _create_fast_compile_target() -> targets.CpuTarget:
    """Returns the host target with fewer registers: smaller tiles run slower but compile faster."""
    host = targets.detect_host_target()
    return dataclasses.replace(host, vectors=dataclasses.replace(host.vectors, registers=FAST_COMPILE_REGISTERS))


def _create_engine(module: Operation, target: targets.CpuTarget | None = None) -> Engine:
    """Zeroes op seeds (LiteRT interprets them differently) and entropy, so both models draw the same random numbers."""
    module = module.clone({})
    module.attributes.pop(LITERT_MARKER, None)  # so that both treat edge cases alike
    for op in module.walk():
        if "seed2" in op.definition.attributes:
            op.attributes.update(seed=0, seed2=0)
    engine = Engine(module, target=target)
    engine.shared.read_entropy = bytes  # zeros, which also keeps calibration reproducible
    return engine


def compile_entry_point(module: Operation) -> Callable[[Sequence[Array]], Sequence[Array]]:
    """Compiles the single entry point of `module`."""
    (key,) = func.get_entry_points(module)
    return create_runnable(_create_engine(module), key)


class Reference:
    """The source model's outputs for the calibration data, or for seeded random inputs if `calls` is None."""

    def __init__(
        self, module: Operation, calls: Mapping[str, Sequence[Call]] | None, measures_sensitivity: bool
    ) -> None:
        self.target = _create_fast_compile_target() if calls is None else None
        engine = _create_engine(module, self.target)
        self.calls: dict[str, Sequence[Call]] = {}
        self.results: dict[str, list[Sequence[Array]]] = {}
        for key, function in func.get_entry_points(module).items():
            run = create_runnable(engine, key)
            if calls is None:
                self.calls[key], self.results[key] = _run_seeded_calls(function, run)
            else:
                self.calls[key] = calls[key][:: math.ceil(len(calls[key]) / MAX_CALLS)]
                self.results[key] = [run(call) for call in self.calls[key]]
        engine.shared.reset()
        self.sensitivity = self._measure_sensitivity(module, engine) if measures_sensitivity else {}

    def _measure_sensitivity(self, module: Operation, engine: Engine) -> dict[str, float]:
        """Returns each output's relative change when inputs move by 1 ULP. Reassociated sums may differ as much."""
        rng = np.random.default_rng(0)
        calls = {
            key: [[_perturb_by_ulp(x, rng) for x in call] for call in key_calls]
            for key, key_calls in self.calls.items()
        }
        relative_errors = {
            name: max(_compute_max_relative_error(*pair) for pair in pairs)
            for name, pairs in self._collect_output_pairs(module, engine, calls).items()
        }
        return {
            name: relative_error for name, relative_error in relative_errors.items() if math.isfinite(relative_error)
        }

    def _collect_output_pairs(
        self, module: Operation, engine: Engine, calls: Mapping[str, Sequence[Call]]
    ) -> dict[str, list[tuple[Array, Array]]]:
        """Returns (actual, expected) per call, by output name. `engine` runs `module` or its converted version."""
        pairs: dict[str, list[tuple[Array, Array]]] = {}
        for (key, function), engine_key in zip(
            func.get_entry_points(module).items(), engine.get_description()["keys"], strict=True
        ):
            body, prefix = function.body, f"{key}/" if len(self.calls) > 1 else ""
            for call, expected_outputs in zip(calls[key], self.results[key], strict=True):
                results = create_runnable(engine, engine_key)(
                    [_quantize_input(*pair) for pair in zip(call, body.arguments, strict=True)]
                )
                columns = zip(
                    func.get_output_names(function), body.terminator.operands, results, expected_outputs, strict=False
                )
                for name, value, actual, expected in columns:
                    pairs.setdefault(prefix + name, []).append(
                        (_dequantize_output(actual, value.element, expected), expected)
                    )
        return pairs

    def require_equivalent(self, module: Operation, written: Operation) -> None:
        for name, pairs in self._collect_output_pairs(module, _create_engine(written, self.target), self.calls).items():
            for actual, expected in pairs:
                tolerance = FLOAT_TOLERANCE * _is_inexact(expected) + SENSITIVITY_MARGIN * self.sensitivity.get(name, 0)
                if (relative_error := _compute_max_relative_error(actual, expected)) > tolerance:
                    raise UnsupportedError(
                        f"the converted model differs from its source, by {relative_error:.2g} of the output {name!r}, "
                        "so nothing was written"
                    )

    def measure_errors(self, module: Operation, written: Operation) -> dict[str, float]:
        outputs = self._collect_output_pairs(module, _create_engine(written, self.target), self.calls)
        return {name: _compute_relative_error(pairs) for name, pairs in outputs.items()}


def _run_seeded_calls(
    function: Operation, run: Callable[[Call], Sequence[Array]]
) -> tuple[list[Call], list[Sequence[Array]]]:
    arguments = function.body.arguments
    errors: list[Error] = []
    for shapes in get_candidate_shapes(function):
        rng = np.random.default_rng(0)
        calls = [
            [_generate_random_input(*pair, rng) for pair in zip(arguments, shapes, strict=True)]
            for _ in range(SEEDED_CALLS)
        ]
        try:
            return calls, [run(call) for call in calls]
        except UnsupportedError:
            raise
        except Error as error:
            errors.append(error)
    raise InputError(f"the model cannot be checked on random inputs, so provide calibration data: {errors[0]}")


def get_candidate_shapes(function: Operation) -> list[tuple[Shape, ...]]:
    """Returns candidate input shapes, since a model need not declare which sizes it accepts."""
    declared = [argument.partial_shape or () for argument in function.body.arguments]
    max_dynamic_count = max((shape[1:].count(None) for shape in declared), default=0)
    candidates = [
        tuple(
            tuple((other if axis else first) if n is None else n for axis, n in enumerate(shape)) for shape in declared
        )
        for first, other in CANDIDATE_EXTENTS
        if other**max_dynamic_count <= MAX_DYNAMIC_ELEMENTS
    ]
    return list(dict.fromkeys([*candidates, function.attributes.get("tk.default_shapes", candidates[0])]))


def _generate_random_input(argument: Value, shape: Sequence[int], rng: np.random.Generator) -> Array:
    """Integers wider than 16 bits are usually indices or counts, so they get small values."""
    element = argument.scalar
    check_tensor(tensor(shape, element))
    if element.is_integer or element.kind == "b":
        low, high = element.limits if element.bits <= 16 else (0, 1) if math.prod(shape) > 4 else (1, 1)
        return np.asarray(rng.integers(low, high, shape, endpoint=True)).astype(element.dtype)
    return np.asarray(rng.uniform(-1, 1, shape)).astype(element.dtype)


def _perturb_by_ulp(array: Array, rng: np.random.Generator) -> Array:
    if array.dtype != np.float32:
        return array
    perturbed: Array = array + np.spacing(array) * rng.integers(-1, 2, array.shape, np.int8)
    return np.where(array == np.rint(array), array, perturbed)  # integral values may be counts or indices


def _is_inexact(array: Array) -> bool:
    return array.dtype.kind in "fc" or "float" in array.dtype.name


def _quantize_input(array: Array, argument: Value) -> Array:
    return (
        quantize_array(array, argument.element)
        if isinstance(argument.element, Quantized) and _is_inexact(array)
        else array
    )


def _dequantize_output(actual: Array, element: Type, expected: Array) -> Array:
    return dequantize_array(actual, element) if isinstance(element, Quantized) and _is_inexact(expected) else actual


def _widen_to_double(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _compute_max_relative_error(actual: Array, expected: Array) -> float:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    actual, expected = _widen_to_double(actual), _widen_to_double(expected)
    finite = np.isfinite(expected)
    if not (np.array_equal(actual[~finite], expected[~finite], equal_nan=True) and np.isfinite(actual[finite]).all()):
        return math.inf
    return float(np.abs(actual[finite] - expected[finite]).max(initial=0) / np.abs(expected[finite]).max(initial=1e-6))


def _compute_relative_error(pairs: Sequence[tuple[Array, Array]]) -> float:
    """Returns the relative RMS error for floats, else the fraction of mismatches. A wrong shape is a full mismatch."""
    error_sum = total = 0.0
    for actual, expected in pairs:
        weights = (
            np.abs(np.nan_to_num(_widen_to_double(expected), posinf=0, neginf=0)) ** 2
            if _is_inexact(expected)
            else np.ones(expected.shape)
        )
        if actual.shape != expected.shape:
            error_sum += float(weights.sum())
        elif _is_inexact(expected):
            finite = np.isfinite(expected)
            error_sum += (np.abs(_widen_to_double(actual[finite]) - _widen_to_double(expected[finite])) ** 2).sum()
        else:
            error_sum += int(np.count_nonzero(actual != expected))
        total += float(weights.sum())
    fraction = error_sum / max(total, 1e-12)
    return math.inf if math.isnan(fraction) else math.sqrt(fraction) if _is_inexact(pairs[0][1]) else fraction

"""Quantizes a prepared module, keeping as many layers in float as `max_error` requires."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.compiler import pass_manager
from tensorkiln.compiler.pass_table import build_quantization_passes, get_pass
from tensorkiln.converter import validation
from tensorkiln.errors import InputError
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import F32, I8, I16, U8, Scalar
from tensorkiln.quantization.calibrate import Statistics, calibrate_module
from tensorkiln.quantization.data import Call
from tensorkiln.quantization.integer import find_float_ops
from tensorkiln.quantization.options import QuantizationOptions
from tensorkiln.quantization.report import OpLocation, Report

MAX_BISECTION_STEPS = 3  # of the search for the minimum number of float layers


class Mode(NamedTuple):
    passes: tuple[str, ...]
    storage: Scalar | None = None  # of the activations
    io_types: tuple[Scalar, ...] = (F32,)  # allowed input and output types


# A layer that has no integer kernel can still have int8 weights.
MODES = {
    "int8": Mode(("tfl-quantize", "tfl-quantize-dynamic-range"), I8, (F32, I8, U8)),
    "int16": Mode(("tfl-quantize", "tfl-quantize-dynamic-range"), I16, (F32, I16)),
    "dynamic": Mode(("tfl-quantize-dynamic-range",)),
    "float16": Mode(("tfl-quantize-float16",)),
}

# Serializes a module; returns the file content and the error of each output.
Serializer = Callable[[Operation], tuple[bytes, dict[str, float]]]


class Attempt(NamedTuple):
    content: bytes
    report: Report
    ranking: list[Operation]  # ops of the float module, by descending error

    @property
    def error(self) -> float:
        return max(self.report.outputs.values(), default=0.0)


@dataclass
class Quantizer:
    module: Operation
    mode: Mode
    input_type: Scalar
    output_type: Scalar
    serialize: Serializer

    def run(self, calls: Mapping[str, Sequence[Call]] | None, max_error: float | None) -> Attempt:
        statistics = Statistics()
        if self.mode.storage and calls:
            with pass_manager.measure_phase("calibration"):
                statistics = calibrate_module(self.module, self.mode.storage, calls, validation.compile_entry_point)
        elif self.mode.storage and not any(op.name == "tfl.quantize" for op in self.module.walk()):
            raise InputError("integer quantization needs calibration data, since the model has no fake-quant ops")
        best = self._try_quantization(statistics, ())
        if max_error is None:
            return best
        ranking, lower_count, upper_count = best.ranking, 0, 0
        while best.error > max_error:
            if upper_count == len(ranking):
                raise InputError(
                    f"the error is {best.error:.2g} with every layer float, so {max_error:g} cannot be met"
                )
            lower_count, upper_count = upper_count, min(max(2 * upper_count, 1), len(ranking))
            best = self._try_quantization(statistics, ranking[:upper_count])
        for _ in range(MAX_BISECTION_STEPS):
            if (count := (lower_count + upper_count) // 2) == lower_count:
                break
            if (attempt := self._try_quantization(statistics, ranking[:count])).error <= max_error:
                best, upper_count = attempt, count
            else:
                lower_count = count
        return best

    def _try_quantization(self, statistics: Statistics, retained_ops: Collection[Operation]) -> Attempt:
        mapping: dict[Value, Value] = {}
        module = self.module.clone(mapping)
        originals = dict(zip(module.walk(), self.module.walk(), strict=True))
        retained_clones = {op for op, original in originals.items() if original in retained_ops}
        types = self.mode.storage or I8, self.input_type, self.output_type
        options = QuantizationOptions(*types, statistics.remap_values(mapping), retained_clones)
        passes, errors = build_quantization_passes(options), options.errors
        pass_manager.run_pipeline(module, [get_pass(name, passes) for name in self.mode.passes])
        ranking = sorted(errors, key=lambda op: -errors[op])
        unquantized = [
            OpLocation.from_op(op) for op in find_float_ops(module) if self.mode.storage and op not in retained_clones
        ]
        content, outputs = self.serialize(module)
        layers = [(OpLocation.from_op(originals[op]), errors[op]) for op in ranking]
        report = Report(outputs, layers, [OpLocation.from_op(op) for op in retained_ops], unquantized)
        return Attempt(content, report, [originals[op] for op in ranking])

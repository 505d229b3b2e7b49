"""Collects calibration statistics: the range of each value group and the moments of each layer's inputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensorkiln.dialects import func
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I8, Array, Quantized, Scalar
from tensorkiln.quantization import equalize, table
from tensorkiln.quantization.data import Call
from tensorkiln.quantization.groups import Group, Groups
from tensorkiln.quantization.layers import Layer
from tensorkiln.quantization.observe import Observation, Probe, Runner
from tensorkiln.quantization.ranges import Histogram, dequantize_array, quantize_array
from tensorkiln.quantization.rounding import Moments
from tensorkiln.rewrite import erase_dead_code

SAMPLED_ROWS = 8192  # input rows sampled per layer, in total over all calls


@dataclass
class Statistics:
    types: dict[Value, Quantized] = field(default_factory=dict)
    histograms: dict[Value, Histogram] = field(default_factory=dict)
    moments: dict[object, Moments] = field(default_factory=dict)  # by the layer's key

    def remap_values(self, mapping: Mapping[Value, Value]) -> Statistics:
        types = {mapping[value]: element for value, element in self.types.items()}
        return Statistics(
            types, {mapping[value]: histogram for value, histogram in self.histograms.items()}, self.moments
        )


def calibrate_module(
    module: Operation, storage: Scalar, calls: Mapping[str, Sequence[Call]], runner: Runner
) -> Statistics:
    """Runs three passes over `calls`: channel magnitudes (to equalize `module` in place), ranges, then layer input
    moments, whose quantization error depends on the ranges."""
    groups = Groups(module, storage)
    requested_values = {op.operands[position] for group in groups for op, position in groups.get_numeric_uses(group)}
    probes = {
        name: Probe(function.body, requested_values, runner) for name, function in func.get_entry_points(module).items()
    }

    channel_scales: dict[Value, Array] = {}

    def iter_observations() -> Iterator[Observation]:
        for observation in (probe(call) for name, probe in probes.items() for call in calls[name]):
            for value in channel_scales.keys() & observation.keys():  # the probes were compiled before equalization
                observation[value] = [array * channel_scales[value] for array in observation[value]]
            yield observation

    if storage is I8 and (connections := equalize.find_layer_connections(module)):
        channel_scales.update(equalize.compute_equalization_scales(connections, iter_observations()))
        for value, channel_scale in channel_scales.items():
            equalize.apply_channel_scale(value, channel_scale)
        erase_dead_code(module)
    statistics = Statistics()
    for group, histogram in _build_histograms(groups, iter_observations()).items():
        if histogram.is_finite:
            statistics.types.update(
                dict.fromkeys(group.members, group.required_type or histogram.find_best_type(storage))
            )
            statistics.histograms.update(dict.fromkeys(group.members, histogram))
    if layers := [layer for op in module.walk() if op.name != "tfl.transpose_conv" and (layer := Layer.from_op(op))]:
        _add_moments(statistics, layers, iter_observations(), -(-SAMPLED_ROWS // sum(map(len, calls.values()))))
    return statistics


def _build_histograms(groups: Groups, observations: Iterator[Observation]) -> dict[Group, Histogram]:
    cutoff = math.log(2 ** (groups.storage.bits + 1))
    users: dict[Value, set[Operation]] = {}
    for op, position in (use for group in groups for use in groups.get_numeric_uses(group)):
        users.setdefault(op.operands[position], set()).add(op)
    histograms: dict[Group, Histogram] = {}
    for observation in observations:
        for value, arrays in observation.items():
            user, *others = users[value]
            if not others and user.name in table.SATURATED:
                arrays = [table.SATURATED[user.name](user, array, cutoff) for array in arrays if array.size]
            if (group := groups[value]) not in histograms:
                histograms[group] = Histogram()
            histograms[group].add(_concatenate_arrays(arrays))
    for group, histogram in histograms.items():
        for constant in group.tables:
            histogram.add(np.asarray(constant.constant), is_sample=False)
    return histograms


def _concatenate_arrays(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate([np.zeros(0, np.float32), *map(np.ravel, arrays)])


def _add_moments(
    statistics: Statistics, layers: Sequence[Layer], observations: Iterator[Observation], rows_per_call: int
) -> None:
    rng = np.random.default_rng(0)
    for observation in observations:
        for layer in layers:
            if not (arrays := [x for x in observation.get(layer.x, ()) if x.size]):
                continue
            rows = np.concatenate([layer.sample_rows(x, -(-rows_per_call // len(arrays)), rng) for x in arrays], 1)
            if element := statistics.types.get(layer.x):
                if layer.key not in statistics.moments:
                    statistics.moments[layer.key] = Moments(*rows.shape[::2])
                statistics.moments[layer.key].add(rows, dequantize_array(quantize_array(rows, element), element))

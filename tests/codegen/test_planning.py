"""Fusion and copy elimination."""

import numpy as np
import pytest
from support.arrays import generate_sample
from support.generated import assert_matches_evaluator
from support.modules import build_module

from tensorkiln.backends.cpu import targets
from tensorkiln.codegen import arena
from tensorkiln.compiler import code_generation
from tensorkiln.compiler.pass_manager import observe_passes
from tensorkiln.dialects.stablehlo import hlo

RNG = np.random.default_rng(0)


def generate_program(body, *shapes):
    module = build_module(body, *[generate_sample(RNG, shape) for shape in shapes])
    return code_generation.generate_program(module, targets.get_target("x86_64-linux", "haswell"))


def get_kernel_kinds(body, *shapes):
    return [launch.description.split()[0] for launch in generate_program(body, *shapes).launches]


def build_dense(x, outputs=16):
    return hlo.dot(x, hlo.constant(generate_sample(RNG, (x.shape[-1], outputs))), ([-1], [0]))


def test_bias_activation_and_residual_fuse_into_the_contraction():
    assert get_kernel_kinds(lambda x: hlo.maximum(build_dense(x) + np.arange(16), 0) + x, (8, 16)) == ["contraction"]


def test_concatenation_operands_are_computed_in_place():
    assert get_kernel_kinds(lambda x: hlo.concatenate([build_dense(x), x * 2], 1), (8, 16)) == ["contraction", "map"]


def test_data_movement_fuses_into_its_consumer():
    assert get_kernel_kinds(
        lambda x: hlo.reverse(hlo.transpose(hlo.slice_axis(x, 0, 1, 7), (1, 0)), [0]) * 2, (8, 16)
    ) == ["map"]


def test_gates_are_one_kernel():
    def build_cell(x):
        a, b, c = (hlo.apply_op("tanh", hlo.slice_axis(x, 0, start, start + 8)) for start in (0, 8, 16))
        return a * b + c * a + b

    assert get_kernel_kinds(build_cell, (24,)) == ["map"]


def test_a_loop_updates_its_tensor_in_place():
    def build_fill_loop(x):
        return hlo.counted_loop(
            64,
            [x * 2],
            lambda iteration, rows: hlo.dynamic_update_slice(rows, hlo.slice_axis(x, 0, 0, 1), [iteration, 0]),
        )

    launches = generate_program(build_fill_loop, (64, 16)).launches
    assert [launch.description.split()[0] for launch in launches if launch.bytes >= 64 * 16 * 4] == ["map"]


def test_equal_kernels_are_emitted_once():
    launches = generate_program(lambda x: build_dense(build_dense(build_dense(x))), (8, 16)).launches
    assert len(launches) == 3
    assert len({launch.kernel for launch in launches}) == 1


def test_live_buffers_never_overlap():
    sizes, lifetimes = RNG.integers(1, 5000, 80), np.sort(RNG.integers(0, 60, (80, 2)))
    offsets = np.array(arena.assign_buffer_offsets(sizes.tolist(), lifetimes.tolist()))
    for step in range(60):
        live = np.flatnonzero((lifetimes[:, 0] <= step) & (step <= lifetimes[:, 1]))
        live = live[np.argsort(offsets[live])]
        assert np.all((offsets + sizes)[live[:-1]] <= offsets[live[1:]])
    assert (offsets + sizes).max() < sizes.sum() * 0.8


@pytest.mark.parametrize(
    "schedule",
    [{"rows": (1,), "vectors": 1}, {"rows": (5,), "vectors": 2, "chains": 2}, {"parallel": True}, {"parallel": False}],
)
def test_an_overridden_schedule_preserves_the_result(schedule):
    overridden = []

    def override_schedule(name, module):
        for op in module.walk():
            if name == "dispatch-form" and op.attributes.get("generator") == "contraction":
                op.attributes["schedule"] = schedule
            if name == "dispatch-assign-arena" and op.attributes.get("generator") == "contraction":
                overridden.append(op["schedule"].items() >= schedule.items())

    weights = generate_sample(RNG, (40, 64))
    with observe_passes(override_schedule):
        assert_matches_evaluator(
            lambda x: hlo.dot(x, hlo.constant(weights), ([-1], [0])), generate_sample(RNG, (23, 40))
        )
    assert overridden == [True]


@pytest.mark.parametrize(("channel_count", "is_aliased"), [(1024, True), (1040, False)])
def test_a_tile_has_no_more_rows_in_a_cache_set_than_it_has_ways(channel_count, is_aliased):
    row_counts = []

    def record_schedule(name, module):
        if name == "dispatch-assign-schedules":
            (dispatch,) = (op for op in module.walk() if op.name == "dispatch.run")
            row_counts.append(np.prod(dispatch["schedule"]["rows"]))

    weights = np.ones((1, 1, channel_count, 8), np.float32)
    with observe_passes(record_schedule):
        generate_program(lambda x: hlo.convolution(x, hlo.constant(weights)), (1, 14, 14, channel_count))
    assert [count <= 7 for count in row_counts] == [is_aliased]

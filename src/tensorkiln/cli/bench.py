"""`tensorkiln bench`"""

import functools
import json
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from tensorkiln.cli.inputs import get_input_paths, get_inputs, input_options
from tensorkiln.cli.options import (
    device_option,
    escape_unprintable,
    json_option,
    model_options,
    report_errors,
    threads_option,
)
from tensorkiln.errors import InputError
from tensorkiln.loader.files import write_file_atomically
from tensorkiln.loader.memory import Array
from tensorkiln.loader.output_paths import check_output_path
from tensorkiln.model import Model, load

_ROUNDS = 10
_COOLDOWN_SECONDS = 0.02  # lets the other runner's workers stop spinning


@click.command()
@model_options
@input_options
@threads_option
@device_option
@click.option("--seconds", type=click.FloatRange(0, 3600), default=1.0, show_default=True, help="Measurement duration.")
@click.option("--against", type=click.Choice(["litert"]), help="Also time LiteRT, in alternating rounds.")
@click.option("--profile", is_flag=True, help="Show each kernel's time and its arithmetic and memory lower bounds.")
@click.option("--trace", type=click.Path(path_type=Path), help="Write one call's timeline, for ui.perfetto.dev.")
@json_option
def command(
    model: Path,
    files: tuple[str, ...],
    seed: int,
    seconds: float,
    against: str | None,
    profile: bool,
    trace: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Time a model's calls from Python."""
    if (profile or trace) and options["device"] != "cpu":
        raise click.UsageError("--profile and --trace need --device cpu")
    with report_errors(model):
        check_output_path(trace, model, get_input_paths(files))
        start = time.perf_counter()
        loaded = load(model, **options)
        arrays = get_inputs(loaded, files, seed)
        results = loaded(*arrays)
        report: dict[str, Any] = {"model": str(model), "threads": loaded.engine.shared.threads}
        report["first_result_ms"] = (time.perf_counter() - start) * 1e3

        runners: dict[str, Callable[[], Any]] = {"tensorkiln": functools.partial(loaded, *arrays)}
        if against:
            runners[against] = _create_litert_runner(loaded, arrays)
            report["greatest_difference"] = _compute_max_difference(results, runners[against]())
        report |= _measure_runners(runners, seconds)
        if against:
            report["speedup"] = report[against]["median_ms"] / report["tensorkiln"]["median_ms"]
        if profile or trace:
            report |= _profile_model(loaded, arrays, seconds, profile, trace)
    click.echo(json.dumps(report) if as_json else escape_unprintable(_format_report(report, list(runners))))


def _measure_runners(runners: Mapping[str, Callable[[], Any]], seconds: float) -> dict[str, dict[str, float]]:
    samples: dict[str, list[float]] = {name: [] for name in runners}
    clock, deadline = time.perf_counter, time.perf_counter() + 2 * seconds * len(runners)
    for _ in range(_ROUNDS):
        for name, runner in runners.items():
            if len(runners) > 1:
                time.sleep(_COOLDOWN_SECONDS)
                runner()
            times, end = samples[name], clock() + seconds / _ROUNDS
            while True:
                before = clock()
                runner()
                times.append((after := clock()) - before)
                if after >= end:
                    break
        if clock() > deadline:
            break
    return {
        name: {
            "median_ms": statistics.median(times) * 1e3,
            "least_ms": min(times) * 1e3,
            "p90_ms": float(np.quantile(times, 0.9)) * 1e3,
            "calls": len(times),
        }
        for name, times in samples.items()
    }


def _create_litert_runner(model: Model, arrays: Sequence[Array]) -> Callable[[], list[Array]]:
    content = model.engine.source.content
    if content[4:8] != b"TFL3" or model.signature != model.signatures[0]:
        raise InputError("--against litert needs a .tflite file, and runs its first signature")
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError:
        raise InputError("--against litert needs `pip install ai-edge-litert`") from None

    def run_litert() -> list[Array]:
        for index, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    try:
        interpreter = Interpreter(model_content=content, num_threads=model.engine.shared.threads)
        inputs = [detail["index"] for detail in interpreter.get_input_details()]
        outputs = [detail["index"] for detail in interpreter.get_output_details()]
        for index, array in zip(inputs, arrays, strict=True):
            interpreter.resize_tensor_input(index, array.shape)
        interpreter.allocate_tensors()
        run_litert()
        interpreter.reset_all_variables()
    except (RuntimeError, ValueError) as error:
        raise InputError(f"LiteRT cannot run it: {error}") from None
    return run_litert


def _compute_max_difference(actual: Mapping[str, Array], expected: Sequence[Array]) -> float | None:
    pairs = list(zip(actual.values(), expected, strict=False))
    if any(lhs.shape != rhs.shape for lhs, rhs in pairs):
        return None
    differences = (np.nan_to_num(np.abs(lhs.astype(complex) - rhs)).max(initial=0) for lhs, rhs in pairs)
    return float(max(differences, default=0))


def _profile_model(
    model: Model, arrays: list[Array], seconds: float, include_kernel_report: bool, trace: Path | None
) -> dict[str, Any]:
    from tensorkiln.diagnostics import profiling

    profile = profiling.profile_model(model, arrays, seconds)
    if trace:
        write_file_atomically(trace, json.dumps(profile.build_timeline()).encode())
    return profiling.build_kernel_report(profile, model.engine.shared.threads) if include_kernel_report else {}


def _format_report(report: Mapping[str, Any], runners: Sequence[str]) -> str:
    lines = _format_kernel_table(report) if "kernels" in report else []
    threads = f"{report['threads']} thread{'s' * (report['threads'] > 1)}"
    lines.append(f"{report['model']}, {threads}, first result after {report['first_result_ms']:,.0f} ms")
    for name in runners:
        row = "{name:11}{median_ms:10.4f} ms   (min {least_ms:.4f}, p90 {p90_ms:.4f}, {calls:,} calls)"
        lines.append(row.format(name=name, **report[name]))
    if "speedup" in report:
        difference = report["greatest_difference"]
        outputs = "the outputs' shapes differ" if difference is None else f"outputs differ by at most {difference:.3g}"
        lines.append(f"{report['speedup']:.2f}x as fast; {outputs}")
    return "\n".join(lines)


def _format_kernel_table(report: Mapping[str, Any]) -> list[str]:
    def format_row(times: Mapping[str, Any], text: str) -> str:
        elapsed, arithmetic, memory = times["us"], times["arithmetic_floor_us"], times["memory_floor_us"]
        return f"{elapsed:10.1f}{elapsed / (total['us'] or 1):7.1%}{arithmetic:10.1f}{memory:10.1f}  {text}"

    kernels = report["kernels"]
    total = {key: sum(kernel[key] for kernel in kernels) for key in ("us", "arithmetic_floor_us", "memory_floor_us")}
    lines = [f"{'us':>10}{'%':>7}{'arith us':>10}{'memory us':>10}  kernel"]
    for kernel in kernels:
        runs = f" x{kernel['runs']}" if kernel["runs"] > 1 else ""
        lines.append(format_row(kernel, f"{kernel['description']}{runs}  at {kernel['location'][:48]}"))
    sizes = f"arena {report['arena_bytes'] / 1024:,.0f} KiB, weights {report['weight_bytes'] / 1024:,.0f} KiB"
    return [*lines, format_row(total, f"all {len(kernels)}, at {report['gigahertz']:.2f} GHz; {sizes}"), ""]

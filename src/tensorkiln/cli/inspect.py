"""`tensorkiln inspect`"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tensorkiln.cli.options import device_option, escape_unprintable, json_option, model_options, report_errors

if TYPE_CHECKING:
    from tensorkiln.codegen.program import Program
    from tensorkiln.compiler.pass_manager import Observer
    from tensorkiln.loader.signature import TensorInfo


@click.command()
@model_options
@device_option
@click.option("--replicas", type=click.IntRange(min=1), default=1, help="Split the batch over this many XLA devices.")
@click.option("--target", help="Show the code for another system, such as aarch64-linux.")
@click.option("--cpu", help="Show the code for another processor, such as cortex-a76.")
@click.option("--asm", is_flag=True, help="List the machine code of each kernel.")
@click.option(
    "--html", type=click.Path(path_type=Path), help="Write a page with kernels, arena and the IR of every pass."
)
@json_option
def command(model: Path, asm: bool, html: Path | None, as_json: bool, **options: Any) -> None:
    """Show a model's inputs, outputs and ops, and what it compiles to."""
    from tensorkiln.diagnostics import inspection, report
    from tensorkiln.loader.files import write_file_atomically
    from tensorkiln.loader.output_paths import check_output_path

    summary: dict[str, Any] = {}
    stages = report.Stages() if html else None
    with report_errors(model):
        check_output_path(html, model)
        try:
            program = _compile_model(model, summary, stages, **options)
            if html and stages:
                text = report.render_page(escape_unprintable(model.name), _format_summary(summary), program, stages)
                write_file_atomically(html, text.encode(errors="replace"))
            if asm:
                summary["assembly"] = inspection.get_assembly_listings(program)
        finally:  # print the partial summary even if compilation fails
            if summary and as_json:
                click.echo(json.dumps(summary, default=str))
            elif summary:
                click.echo(escape_unprintable(_format_table(_format_summary(summary))))
        if asm and not as_json:
            _list_assembly(summary["assembly"], program)


def _compile_model(model: Path, summary: dict[str, Any], stages: Observer | None, **options: Any) -> Program:
    """Updates `summary` after each stage. A dynamic dimension is set to the file's default, or to 1."""
    from tensorkiln.backends.cpu import targets
    from tensorkiln.cli.inputs import generate_random_inputs
    from tensorkiln.compiler import code_generation, pass_manager, placement, signatures, sources
    from tensorkiln.diagnostics import inspection
    from tensorkiln.dialects import func
    from tensorkiln.engine import Engine
    from tensorkiln.loader import arguments

    is_cross_compiling = options["target"] or options["cpu"]
    target = (
        targets.get_target(options["target"], options["cpu"]) if is_cross_compiling else targets.detect_host_target()
    )
    module = sources.read_model(model, options["signature"], options["inputs"], options["outputs"])
    engine = Engine(module)
    summary.update(signatures=list(func.get_entry_points(module)), ops=inspection.count_ops(module))
    summary["signature"] = key = sources.get_default_signature(module)
    declared, outputs = signatures.get_signature(func.get_entry_points(module)[key])
    arguments.check_input_names(options["shapes"], declared)
    inputs = arguments.refine_shapes(declared, options["shapes"])
    summary.update(inputs=list(map(_describe_tensor, inputs)), outputs=list(map(_describe_tensor, outputs)))

    arrays = generate_random_inputs(engine, key, inputs, seed=0)
    observer = stages or (lambda name, module: None)
    observer("as read", module)
    with pass_manager.observe_passes(observer):
        lowered = engine.compiler.lower_request(engine.create_request(key, [array.shape for array in arrays], arrays))
    static_signature = signatures.get_signature(func.get_entry_points(lowered)[key])
    if any(info.static_shape is None for info in inputs + outputs):
        summary["compiled_for"] = list(
            map(_describe_tensor, static_signature.inputs + static_signature.outputs[: len(outputs)])
        )
    if (request := (options["device"], options["replicas"])) != ("cpu", 1):
        placement.check_request(*request)
        summary["placement"] = placement.explain_placement(
            placement.plan_placement(lowered, *request, engine.shared.threads)
        )
    with pass_manager.observe_passes(observer):
        program = code_generation.generate_program(lowered, target)
    summary.update(inspection.get_program_statistics(program))
    return program


def _describe_tensor(info: TensorInfo) -> dict[str, Any]:
    return info._asdict() | {"dtype": info.dtype.name, "text": repr(info)}


def _format_summary(summary: dict[str, Any]) -> dict[str, str]:
    from tensorkiln.diagnostics.inspection import format_quantity

    def format_counts(ops: dict[str, int]) -> str:
        return ", ".join(f"{count} {name}" for name, count in ops.items())

    rows = {}
    if len(summary["signatures"]) > 1:
        rows["signatures"] = ", ".join(
            key + " (shown)" * (key == summary.get("signature")) for key in summary["signatures"]
        )
    for section in ("inputs", "outputs", "compiled_for"):
        if section in summary:
            rows[section.replace("_", " ")] = "\n".join(info["text"] for info in summary[section]) or "none"
    rows["ops"] = f"{sum(summary['ops'].values())}: {format_counts(summary['ops'])}"
    for number, part in enumerate(summary.get("placement", ()), 1):
        rows[f"part {number}"] = f"on {part['device']}: {part['reason']}\n{format_counts(part['ops'])}"
    if "kernels" in summary:
        rows["target"] = summary["target"]
        rows["kernels"] = f"{summary['kernels']}, launched from {summary['launches']} call sites"
        rows["multiplies"] = format_quantity(summary["multiplies"])
        rows["weights"], rows["arena"] = (
            format_quantity(summary["weight_bytes"], "B"),
            format_quantity(summary["arena_bytes"], "B"),
        )
        if summary["state_bytes"]:
            rows["state"] = format_quantity(summary["state_bytes"], "B")
    return rows


def _format_table(rows: dict[str, str]) -> str:
    indent = " " * (max(map(len, rows)) + 2)
    lines = []
    for name, text in rows.items():
        wrapped = [click.wrap_text(line, 120, indent, indent) for line in text.split("\n")]
        lines.append(name + "\n".join(wrapped)[len(name) :])
    return "\n".join(lines)


def _list_assembly(listings: dict[str, str], program: Program) -> None:
    for symbol, listing in listings.items():
        uses = (f"  # {use.description} from {use.location}" for use in program.launches if use.kernel == symbol)
        click.echo(
            "\n".join(["", f"{symbol}:", *(escape_unprintable(use).replace("\n", " ") for use in uses), listing])
        )

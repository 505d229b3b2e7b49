"""`tensorkiln convert`"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tensorkiln.cli.options import json_option, model_options, report_errors
from tensorkiln.loader.files import write_file_atomically
from tensorkiln.loader.output_paths import check_output_path

if TYPE_CHECKING:
    from tensorkiln.quantization.report import Report

_IO_TYPE = click.Choice(["float32", "int8", "uint8", "int16"])
_FORMATS = {".tflite": "tflite", ".lite": "tflite", ".mlir": "mlir"}


@click.command()
@model_options
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="A .tflite or .mlir file.")
@click.option("--quantize", type=click.Choice(["int8", "int16", "dynamic", "float16"]),
              help="8-bit weights with 8- or 16-bit activations, or narrow weights only.")  # fmt: skip
@click.option("--calibration", type=click.Path(path_type=Path), metavar="PATH",
              help="Representative inputs: a .npy or .npz file, or a directory of them.")  # fmt: skip
@click.option("--input-type", type=_IO_TYPE, help="The type of a quantized model's inputs; by default, float32.")
@click.option("--output-type", type=_IO_TYPE, help="The type of a quantized model's outputs; by default, float32.")
@click.option("--max-error", type=click.FloatRange(0, min_open=True), metavar="FRACTION",
              help="Keep inaccurate layers float until no output's error exceeds this, e.g. 0.02.")  # fmt: skip
@click.option("--stablehlo", is_flag=True, help="Write .mlir as StableHLO, which needs static shapes.")
@click.option("--check/--no-check", default=True, help="Run the result, and compare it with its source.")
@json_option
def command(model: Path, output: Path, stablehlo: bool, as_json: bool, **options: Any) -> None:
    """Convert a model to .tflite or MLIR, and check the result."""
    if (format := _FORMATS.get(output.suffix.lower())) is None:
        raise click.BadParameter("the name must end in .tflite or .mlir", param_hint="--output")
    if stablehlo and format != "mlir":
        raise click.UsageError("--stablehlo needs an output that ends in .mlir")
    from tensorkiln.converter.conversion import convert

    reports: list[Report] = []
    with report_errors(model):
        check_output_path(output, model, [options["calibration"]])
        content = convert(model, format="stablehlo" if stablehlo else format, report=reports.append, **options)
        write_file_atomically(output, content)
    if as_json:
        summary = {"output": str(output), "bytes": len(content), "checked": options["check"]}
        click.echo(json.dumps(summary | (_serialize_report(reports[0]) if reports else {})))
        return
    check_status = ", not checked" if not options["check"] else "" if reports else ", with the results of its source"
    if options["calibration"] and not options["quantize"]:
        click.echo("note: without --quantize, the calibration data serves only to check the result", err=True)
    click.echo("\n".join([f"wrote {output}: {len(content):,} bytes{check_status}", *filter(None, map(str, reports))]))


def _serialize_report(report: Report) -> dict[str, Any]:
    return {
        "errors": report.outputs,
        "layers": [{**location._asdict(), "error": error} for location, error in report.layers],
        "kept_float": [location._asdict() for location in report.kept],
        "float": [location._asdict() for location in report.floats],
    }

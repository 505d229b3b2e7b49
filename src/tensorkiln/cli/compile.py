"""`tensorkiln compile`"""

import json
from pathlib import Path
from typing import Any

import click

from tensorkiln.cli.options import json_option, model_options, report_errors


def _list_targets(context: click.Context, _option: click.Parameter, is_requested: bool) -> None:
    if is_requested:
        from tensorkiln.backends.cpu.targets import TARGETS, get_target
        from tensorkiln.compiler.artifacts import get_output_suffixes

        for name in TARGETS:
            target = get_target(name)
            click.echo(f"{name:19}{' '.join(get_output_suffixes(target)):11}{' '.join(target.family.cpus)}")
        context.exit()


@click.command()
@model_options
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="NAME.so, NAME.a or NAME.o.")
@click.option("--target", help="A system such as aarch64-linux.  [default: the host]")
@click.option("--cpu", help="A processor such as cortex-a76.  [default: the target's first, or the host's]")
@click.option("--list-targets", is_flag=True, is_eager=True, expose_value=False, callback=_list_targets,
              help="List the targets with their output formats and their CPUs.")  # fmt: skip
@json_option
def command(model: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Compile a model into a C library and its header.

    It needs no toolchain. The output's stem is the prefix of the library's functions.
    """
    from tensorkiln.compiler.c_library import compile

    with report_errors(model):
        compile(model, output, **options)
        size, header = output.stat().st_size, output.with_suffix(".h")
    if as_json:
        click.echo(json.dumps({"library": str(output), "header": str(header), "bytes": size}))
    else:
        click.echo(f"wrote {output} ({size / 1024:,.0f} KiB) and {header}")

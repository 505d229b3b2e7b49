"""`tensorkiln opt`"""

from typing import BinaryIO

import click

from tensorkiln.cli.options import exit_with_internal_error
from tensorkiln.errors import Error, InternalError


def _list_passes(context: click.Context, _: click.Parameter, is_requested: bool) -> None:
    if is_requested:
        from tensorkiln.compiler.pass_table import iterate_passes

        summaries = {row.name: row.summary for row in iterate_passes()}
        width = max(map(len, summaries))
        click.echo("\n".join(f"{name:{width}}  {summary}" for name, summary in sorted(summaries.items())))
        context.exit()


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option("-p", "--pass", "passes", multiple=True, metavar="PASS", help="Run this pass. May be repeated.")
@click.option("--split-input-file", is_flag=True, help="Treat the parts between `// -----` lines separately.")
@click.option("--verify-diagnostics", is_flag=True, help="Check errors against `// expected-error` comments.")
@click.option("--locations", is_flag=True, help="Print each op's source location.")
@click.option("--list-passes", is_flag=True, is_eager=True, expose_value=False, callback=_list_passes,
              help="List the passes and exit.")  # fmt: skip
def command(
    file: BinaryIO, passes: tuple[str, ...], split_input_file: bool, verify_diagnostics: bool, locations: bool
) -> None:
    """Run passes on MLIR text, and print the result.

    FILE may be - for standard input.
    """
    from tensorkiln.compiler import opt
    from tensorkiln.compiler.pass_table import iterate_passes
    from tensorkiln.formats.detection import convert_to_utf8

    if unknown := [name for name in passes if name not in (row.name for row in iterate_passes())]:
        raise click.BadParameter(f"there is no pass {unknown[0]}; --list-passes lists them", param_hint="-p")
    text, name = convert_to_utf8(file.read()).decode(errors="surrogateescape"), getattr(file, "name", "<stdin>")
    if "\0" in text[:64]:
        raise click.ClickException(f"{name} is not text; `tensorkiln convert MODEL -o OUT.mlir` writes a model as MLIR")
    run = opt.verify_diagnostics if verify_diagnostics else opt.opt
    failed = False
    for index, case in enumerate(opt.split_cases(text) if split_input_file else [text]):
        if index:
            click.echo(opt.SPLIT_MARKER)
        try:
            click.echo(run(case, passes, file=name, locations=locations), nl=False)
        except InternalError as error:
            exit_with_internal_error(error)
        except Error as error:
            click.echo(f"error: {error}" if name in str(error) else f"error: {name}: {error}", err=True)
            failed = True
    if failed:
        raise SystemExit(1)

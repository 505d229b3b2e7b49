"""The options and the error reporting that the commands share."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import click

from tensorkiln.errors import Error, InternalError

INTERNAL_ERROR_STATUS = 70  # EX_SOFTWARE in sysexits.h
MESSAGE_LIMIT = 1500


def _parse_names(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    return [name for text in values for name in text.split(",")] or None


def _parse_shapes(
    _context: click.Context, _option: click.Parameter, values: tuple[str, ...]
) -> dict[str, tuple[int | None, ...]] | None:
    shapes = {}
    for text in values:
        name, _, listed = text.rpartition("=")
        extents = [extent.strip() for extent in listed.split(",")] if listed else []
        if not name or not all(extent == "?" or extent.isdecimal() for extent in extents):
            raise click.BadParameter(f"{text!r} is not like NAME=1,?,40")
        shapes[name] = tuple(None if extent == "?" else int(extent) for extent in extents)
    return shapes or None


def combine_decorators[Command: Callable[..., Any]](*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply_decorators(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


model_options = combine_decorators(
    click.argument("model", type=click.Path(path_type=Path, readable=False)),
    click.option("--signature", metavar="KEY", help="The signature to use, if the model has several."),
    click.option("--inputs", metavar="NODE,...", multiple=True, callback=_parse_names,
                 help="The input nodes of the subgraph to extract from a GraphDef."),
    click.option("--outputs", metavar="NODE,...", multiple=True, callback=_parse_names,
                 help="The output nodes of that subgraph."),
    click.option("--shape", "shapes", metavar="NAME=1,?,40", multiple=True, callback=_parse_shapes,
                 help="An input's extents; ? is a dynamic dimension."),
)  # fmt: skip
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
device_option = click.option(
    "--device", metavar="NAME", default="cpu", show_default=True, help="cpu, auto, xla, or xla:gpu and the like."
)
threads_option = click.option(
    "--threads", metavar="N", type=click.IntRange(min=1), help="Threads for one call; by default one per CPU, up to 8."
)


def escape_unprintable(text: str) -> str:
    """Escapes control characters, so that names from a model cannot inject terminal escape sequences."""
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1] for character in text
    )


def exit_with_internal_error(error: InternalError) -> NoReturn:
    import traceback

    click.echo(escape_unprintable(f"{''.join(traceback.format_exception(error.__cause__))}error: {error}"), err=True)
    sys.exit(INTERNAL_ERROR_STATUS)


@contextlib.contextmanager
def report_errors(file: Path | str) -> Iterator[None]:
    """Exits with status 1 and one short message if the model or an input is bad, and with 70 on an internal error."""
    try:
        yield
    except InternalError as error:
        exit_with_internal_error(error)
    except BrokenPipeError:
        raise  # click exits silently
    except OSError as error:
        message = f"{error.filename or file}: {error.strerror or error}"
    except Error as error:
        message = str(error) if str(error).startswith(f"{file}:") else f"{file}: {error}"
    except MemoryError:
        message = f"{file}: there is not enough memory"
    else:
        return
    message = escape_unprintable(message)
    click.echo(f"error: {message[:MESSAGE_LIMIT]}{' ...' * (len(message) > MESSAGE_LIMIT)}", err=True)
    sys.exit(1)

"""The command line. A command imports the compiler only when it runs."""

import click

from tensorkiln import __version__
from tensorkiln.cli import bench, compile, convert, inspect, opt, run

COMMANDS = {"run": run, "bench": bench, "inspect": inspect, "convert": convert, "compile": compile, "opt": opt}
_MODEL_HELP = (
    "MODEL is a .tflite file, a SavedModel directory, a frozen GraphDef, MLIR, a jax.export file or a Keras file."
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In workflow order, not alphabetical order."""
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = COMMANDS[cmd_name].command
        if any(parameter.name == "model" for parameter in command.params):
            command.epilog = _MODEL_HELP
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="tensorkiln")
def main() -> None:
    """An optimizing compiler for TensorFlow-family models.

    \b
    tensorkiln inspect model.tflite
    tensorkiln run model.tflite --input x.npy -o y.npz
    tensorkiln convert saved_model -o model.tflite --quantize dynamic
    tensorkiln compile model.tflite -o model.so --target aarch64-linux
    """

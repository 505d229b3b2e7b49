"""Runs the examples in the CLI, Python and C pages of docs/."""

import os
import re
import shlex
import subprocess

import pytest
from click.testing import CliRunner
from support.c_programs import require_tool
from support.models import EXAMPLES

from tensorkiln.cli import main


@pytest.mark.parametrize("page", ["cli.md", "python.md", "c.md"])
def test_the_examples_run(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    os.symlink(EXAMPLES, "examples")
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (EXAMPLES.parent / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(code, {})
            continue
        for line in code.splitlines():
            program, *arguments = shlex.split(line)
            if program == "tensorkiln":
                result = CliRunner().invoke(main, arguments, catch_exceptions=False)
                assert result.exit_code == 0, result.output
            else:
                require_tool(program)
                subprocess.run(line, shell=True, check=True)

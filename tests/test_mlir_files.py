"""Runs the RUN lines of every .mlir file under this directory, in process:

// RUN: tensorkiln opt -p PASS [--split-input-file] [--verify-diagnostics] [| filecheck [--check-prefix NAME]]
"""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options

from tensorkiln.cli.opt import command

TESTS_DIRECTORY = Path(__file__).parent


def run_file(path, output_path):
    runs = re.findall(r"^// RUN: tensorkiln opt\b(.*?)(\| filecheck\b.*)?$", path.read_text(), re.MULTILINE)
    assert runs, "the file has no RUN line"
    for options, check in runs:
        result = CliRunner().invoke(
            command, [str(path), *shlex.split(options.replace("%s", ""))], catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        if check:
            output_path.write_text(result.stdout)
            arguments = [*shlex.split(check.replace("%s", ""))[1:], "--input-file", str(output_path), str(path)]
            assert Matcher.from_opts(parse_argv_options(arguments)).run() == 0, result.stdout


@pytest.mark.parametrize(
    "path", sorted(TESTS_DIRECTORY.rglob("*.mlir")), ids=lambda path: path.relative_to(TESTS_DIRECTORY).as_posix()
)
def test_file(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_VERIFY", "1")
    run_file(path, tmp_path / "printed.mlir")


@pytest.mark.parametrize(
    "text",
    [
        "// RUN: tensorkiln opt | filecheck\n// CHECK: @other\nfunc.func private @f()",
        "// RUN: tensorkiln opt --verify-diagnostics\nfunc.func private @f()  // expected-error {{never}}",
        "// RUN: tensorkiln opt --verify-diagnostics\n// expected-error {{expected a type}}\nfunc.func @f(?)",
    ],
)
def test_a_wrong_expectation_fails(text, tmp_path):
    (tmp_path / "wrong.mlir").write_text(text)
    with pytest.raises(AssertionError):
        run_file(tmp_path / "wrong.mlir", tmp_path / "printed.mlir")

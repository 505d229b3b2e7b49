import json
import re
import shutil
import subprocess

import pytest
from click.testing import CliRunner
from support.paths import REPOSITORY

from tensorkiln.cli import main

DIGITS_MODEL = REPOSITORY / "examples/digits.tflite"
MARKUP_NAME = "</script><img src=x onerror=\\22document.title='broken'\\22>\\1B[31m"
MODEL = f"""
func.func @main(%x: tensor<?x8xf32>) -> tensor<?x5xf32> attributes {{tk.inputs = ["{MARKUP_NAME}"]}} {{
  %w = stablehlo.constant dense<{[[(7 * i + j) % 11 + 0.5 for j in range(5)] for i in range(8)]}> : tensor<8x5xf32>
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
    : (tensor<?x8xf32>, tensor<8x5xf32>) -> tensor<?x5xf32> loc("{MARKUP_NAME}")
  %z = stablehlo.multiply %y, %y : tensor<?x5xf32>
  return %z : tensor<?x5xf32>
}}"""
# Clicks a value in the left pane, and reports the resulting page state in the title.
CLICK = """<script>
const [left, right] = document.querySelectorAll("pre");
[...left.querySelectorAll("span")].find(span => span.textContent == "%1").click();
document.title = JSON.stringify({
  chosen: [...left.querySelectorAll(".chosen")].map(span => span.textContent), images: document.images.length,
  rows: document.querySelectorAll("tbody tr").length, right: right.textContent.includes("stablehlo.dot_general"),
  title: document.title,
});
</script>"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.mlir").write_text(MODEL)
    return tmp_path / "model.mlir"


def run_inspect(*arguments, status=0):
    result = CliRunner().invoke(main, ["inspect", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_the_report_matches_the_model(model):
    report = json.loads(run_inspect(model, "--json").stdout)
    assert report["ops"] == {"stablehlo.dot_general": 1, "stablehlo.multiply": 1}
    assert (report["inputs"][0]["shape"], report["compiled_for"][0]["shape"]) == ([None, 8], [1, 8])
    assert report["multiplies"] == 8 * 5
    assert report["weight_bytes"] >= 8 * 5 * 4
    assert "\x1b" not in run_inspect(model, "--asm").stdout


def test_machine_code_is_listed_by_kernel():
    report = json.loads(run_inspect(DIGITS_MODEL, "--asm", "--json", "--target", "aarch64-linux").stdout)
    assert len(report["assembly"]) == report["kernels"] + 1  # and the entry point
    assert all(re.search(r"\bret\b", listing) for listing in report["assembly"].values())


def test_a_model_that_does_not_compile_still_shows_its_ops(model):
    model.write_text('func.func @main(%x: tensor<f32>) { "vendor.op"(%x) : (tensor<f32>) -> () \n return }')
    result = run_inspect(model, status=1)
    assert "1 vendor.op" in result.stdout
    assert "vendor.op" in result.stderr


def test_the_placement_is_explained(model):
    pytest.importorskip("jax")
    assert "on cpu: no part of it is faster on xla:" in run_inspect(model, "--device", "auto").stdout


def test_the_page_draws_every_launch_and_needs_no_other_file(tmp_path):
    report = json.loads(run_inspect(DIGITS_MODEL, "--json", "--html", tmp_path / "page.html").stdout)
    page = (tmp_path / "page.html").read_text("utf-8")
    assert page.count("<circle") == report["launches"] <= page.count("<path") + 1
    assert "<rect" in page
    assert not re.search(r'\b(src=|href="[^#]|url\()', page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_click_highlights_a_value_and_names_are_escaped(model, tmp_path):
    run_inspect(model, "--html", page := tmp_path / "page.html")
    page.write_text(page.read_text("utf-8") + CLICK, "utf-8")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    browser = ["chromium", "--headless", "--no-sandbox", *offline, f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run([*browser, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120).stdout
    assert json.loads(re.search(r"<title>(.*?)</title>", dom)[1]) == {
        "chosen": ["%1"] * 3,
        "images": 0,
        "rows": 1,
        "right": True,
        "title": "model.mlir · tensorkiln",
    }

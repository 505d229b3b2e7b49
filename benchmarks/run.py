"""Times .tflite models against LiteRT and OpenVINO, and rewrites the table and the chart of docs/performance.md.

    pip install ".[bench]" && pip install --no-deps openvino
    python benchmarks/run.py FILE_OR_DIRECTORY...

Run it on an idle machine. Each model gets processes of its own, with an empty cache.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
OVERHEAD_ONLY_MS = 0.01  # LiteRT's time, below which a model measures only the call
COLUMNS = {
    "Model": "{name}",
    "tensorkiln ms": "{tensorkiln:.3f}",
    "LiteRT ms": "{litert:.3f}",
    "OpenVINO ms": "{openvino}",
    "Floor ms": "{floor:.3f}",
    "LiteRT / ours": "{ratio:.2f}",
    "Compile s": "{compile:.1f}",
    "Peak MiB cold": "{cold_mib:.0f}",
    "Arena + weights MiB": "{run_mib:.1f}",
}


def measure_model(path, threads):
    command = [sys.executable, Path(__file__).with_name("measure.py"), path, str(threads)]
    with tempfile.TemporaryDirectory() as cache:
        process = subprocess.run(
            command, env=os.environ | {"TENSORKILN_CACHE": cache}, stdout=subprocess.PIPE, check=False
        )
    # The other runtimes run last, so that a crash in one loses only its own result.
    row = json.loads(process.stdout.splitlines()[-1])
    openvino = f"{row['openvino']:.3f}" if "openvino" in row else "fails"
    return row | {"name": path.stem, "ratio": row["litert"] / row["tensorkiln"], "openvino": openvino}


def format_table(rows):
    lines = [COLUMNS, ["---", *["---:"] * (len(COLUMNS) - 1)]]
    lines += [[cell.format(**row) for cell in COLUMNS.values()] for row in rows]
    ratios = [row["ratio"] for row in rows if row["litert"] >= OVERHEAD_ONLY_MS]
    mean = (
        f"The geometric mean is **{statistics.geometric_mean(ratios):.2f}x** and the median "
        f"{statistics.median(ratios):.2f}x, over the {len(ratios)} models"
    )
    return f"{mean} that take LiteRT 10 µs or more.\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw_chart(rows, path):
    import matplotlib.pyplot as plt

    rows = sorted((row for row in rows if row["litert"] >= OVERHEAD_ONLY_MS), key=lambda row: row["ratio"])
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 8})
    figure, axes = plt.subplots(figsize=(7, 0.17 * len(rows) + 0.7), layout="constrained")
    bars = axes.barh([row["name"] for row in rows], [row["ratio"] for row in rows], color="#b8532a")
    axes.bar_label(bars, fmt="%.1fx", padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="times as fast as LiteRT", ymargin=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    rows = []
    for path in (file for argument in arguments.paths for file in (sorted(argument.glob("*.tflite")) or [argument])):
        rows.append(measure_model(path, arguments.threads))
        print("{name:40}{ratio:6.2f}x".format(**rows[-1]), flush=True)
    page = DOCS / "performance.md"
    page.write_text(
        re.sub(r"(?s)(?<=<!-- table -->\n).*(?=\n<!-- end -->)", lambda _: format_table(rows), page.read_text())
    )
    draw_chart(rows, DOCS / "performance.svg")


if __name__ == "__main__":
    main()

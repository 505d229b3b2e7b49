"""Renders `page.html`. All text from the model is escaped here, or embedded as JSON and shown as text nodes."""

import json
from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path
from string import Template

from tensorkiln.backends.cpu.kernel import BYTES_PER_CYCLE
from tensorkiln.codegen.program import Launch, Program
from tensorkiln.diagnostics.inspection import format_quantity
from tensorkiln.diagnostics.report.stages import Stages

ROW_HEIGHT, GUTTER_WIDTH = 24, 110  # pixels: a kernel's row, and the space for the graph's edges beside it


def render_page(title: str, summary: Mapping[str, str], program: Program, stages: Stages) -> str:
    return Template(Path(__file__).with_name("page.html").read_text("utf-8")).substitute(
        title=escape(title),
        facts="".join(f"<dt>{escape(name)}</dt><dd>{escape(text)}</dd>" for name, text in summary.items()),
        row=ROW_HEIGHT,
        gutter=GUTTER_WIDTH,
        graph=_render_graph(program.launches),
        kernels="".join(_render_kernel_rows(program.launches)),
        arena_size=format_quantity(program.arena_bytes, "B"),
        arena=_render_arena(program),
        stages=json.dumps(stages.texts).replace("<", "\\u003c"),
    )


def _estimate_cycles(launch: Launch) -> float:
    """Returns the roofline lower bound: the larger of the compute and memory cycle counts."""
    return max(launch.multiplies / launch.multiplies_per_cycle, launch.bytes / BYTES_PER_CYCLE)


def _render_kernel_rows(launches: list[Launch]) -> Iterable[str]:
    total, max_cycles = sum(map(_estimate_cycles, launches)) or 1, max(map(_estimate_cycles, launches), default=0) or 1
    for launch in launches:
        texts = (launch.description, str(launch.location), launch.kernel)
        cells = "".join(f'<td title="{escape(text)}">{escape(text)}</td>' for text in texts)
        cells += (
            f"<td>{format_quantity(launch.multiplies) if launch.multiplies else ''}</td><td>"
            f"{format_quantity(launch.bytes, 'B')}</td>"
        )
        bar = f'<div class="bar" style="width:{_estimate_cycles(launch) / max_cycles:.1%}"></div>'
        yield f"<tr>{cells}<td>{_estimate_cycles(launch) / total:.1%}</td><td>{bar}</td></tr>"


def _render_graph(launches: list[Launch]) -> str:
    """Returns an SVG with a node per launch and an edge from each producer to its consumers."""
    x, shapes = GUTTER_WIDTH - 12, []
    for index, launch in enumerate(launches):
        y = (index + 1.5) * ROW_HEIGHT
        for source in launch.sources:
            start, control_x = (source + 1.5) * ROW_HEIGHT, x - min(x, 22 * (index - source - 1) ** 0.5)
            shapes.append(f'<path d="M{x} {start}C{control_x:.0f} {start} {control_x:.0f} {y} {x} {y}"/>')
        shapes.append(f'<circle cx="{x}" cy="{y}" r="4"/>')
    return f'<svg width="{GUTTER_WIDTH}" height="{(len(launches) + 1) * ROW_HEIGHT}">{"".join(shapes)}</svg>'


def _render_arena(program: Program) -> str:
    steps, size = max((allocation.last + 1 for allocation in program.allocations), default=1), program.arena_bytes or 1
    return "".join(
        f'<rect x="{allocation.first / steps:.3%}" width="{(allocation.last + 1 - allocation.first) / steps:.3%}"'
        f' y="{1 - (allocation.offset + allocation.size) / size:.3%}" height="{allocation.size / size:.3%}">'
        f"<title>{format_quantity(allocation.size, 'B')} at offset {allocation.offset},"
        f" steps {allocation.first} to {allocation.last}</title></rect>"
        for allocation in program.allocations
    )

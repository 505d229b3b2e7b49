"""Statistics that `inspect` reports about a model and its generated code."""

import re
from collections import Counter
from typing import Any

from tensorkiln.codegen.program import Program
from tensorkiln.compiler.object_code import emit_assembly
from tensorkiln.ir import Operation
from tensorkiln.partition.description import is_placeable


def count_ops(module: Operation) -> dict[str, int]:
    """Counts ops by name, most frequent first, excluding constants, terminators and functions."""
    ops = (op for op in module.body.walk() if is_placeable(op) and op.name != "func.func")
    return dict(Counter(op.name for op in ops).most_common())


def get_program_statistics(program: Program) -> dict[str, Any]:
    """Returns static totals for `program`. A kernel in a loop counts once."""
    return {
        "target": f"{program.target.triple} ({program.target.cpu})",
        "launches": len(program.launches),
        "kernels": len({launch.kernel for launch in program.launches}),
        "multiplies": sum(int(launch.multiplies) for launch in program.launches),
        "weight_bytes": program.weights.size + program.constants.size,
        "arena_bytes": program.arena_bytes,
        "state_bytes": program.state.size,
    }


def get_assembly_listings(program: Program) -> dict[str, str]:
    """The assembly of each kernel and entry point, by its symbol."""
    symbols = {function["name"] for function in program.code.body}
    listings: dict[str, list[str]] = {}
    lines: list[str] = []
    for line in emit_assembly(program).splitlines():
        label = re.match(r'"?_?([\w.]+)"?:', line)
        if label and label[1] in symbols:
            lines = listings[label[1]] = []
        elif line.startswith((".Lfunc_end", "Lfunc_end")):
            lines = []
        elif line.strip() and (label or not line.lstrip().startswith(".")):
            lines.append(line)
    return {symbol: "\n".join(lines) for symbol, lines in listings.items()}


def format_quantity(count: float, unit: str = "") -> str:
    """Formats `count` with binary prefixes if `unit` is "B", else with SI prefixes."""
    step, prefixes = (1024, ("", "Ki", "Mi", "Gi")) if unit == "B" else (1000, ("", "k", "M", "G"))
    power = max(power for power in range(len(prefixes)) if not power or count >= step**power)
    return f"{count / step**power:,.{1 if power else 0}f} {prefixes[power]}{unit}".strip()

"""docs/ops.md is generated from the op tables: run this file to regenerate it."""

import textwrap

from support.paths import REPOSITORY

from tensorkiln.dialects import func
from tensorkiln.formats.tflite.schema import BUILTINS
from tensorkiln.ir import OPS
from tensorkiln.lowering.tfl_to_stablehlo import legalize
from tensorkiln.lowering.tfl_to_stablehlo.common import CUSTOM
from tensorkiln.lowering.tfl_to_stablehlo.control import Tracer

PAGE = REPOSITORY / "docs" / "ops.md"
PSEUDO_OPS = {"tfl.custom", "tfl.delegate", "tfl.placeholder_for_greater_op_codes"}
TEMPLATE = """\
# Supported ops

This page is written from the op tables by `python tests/lowering/tfl_to_stablehlo/test_ops_page.py`.

## LiteRT builtins ({count})

Each runs at any rank up to 32, with NumPy's broadcasting. [Integer arithmetic](integer-arithmetic.md) covers the
quantized forms, and [Moving from LiteRT](migrating.md) the shapes that depend on data.

{builtins}

These are not supported. Most need strings, or have no kernel in LiteRT.

{missing}

## Custom ops

{custom}

An op whose name starts with `Flex` runs as the TensorFlow op that it holds.

## Other formats

See [TensorFlow ops](tf-ops.md) and [StableHLO](stablehlo.md).
"""


def format_names(names):
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 120)


def render_page():
    rules = Tracer(legalize.load_rules(), func.create_module()).rules
    names = {True: [], False: []}
    for builtin in BUILTINS.values():
        if builtin.op not in PSEUDO_OPS:
            is_supported = builtin.op in OPS and legalize.is_supported(builtin.op, rules)
            names[is_supported].append(builtin.op.removeprefix("tfl.").replace(".", "_").upper())
    custom = {root.removeprefix(CUSTOM) for root, _ in rules._rules if root.startswith(CUSTOM)}
    lists = {"builtins": names[True], "missing": names[False], "custom": custom}
    return TEMPLATE.format(count=len(names[True]), **{k: format_names(v) for k, v in lists.items()})


def test_page_is_current():
    assert PAGE.read_text() == render_page()


if __name__ == "__main__":
    PAGE.write_text(render_page())

"""The shape functions and builtin codes of the `tfl` op table."""

import pytest

from tensorkiln.dialects import func, tfl
from tensorkiln.dialects.tfl import lite
from tensorkiln.formats.tflite.schema import BUILTIN_OF, BUILTINS
from tensorkiln.ir import OPS, Trait, build_value, verify
from tensorkiln.ir.types import F32, I32, Tensor

POOL = {"filter_height": 2, "filter_width": 2, "stride_h": 2, "stride_w": 2, "padding": "VALID"}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda x, ids: lite.build_op("densify", x), (None, 4, 6, 3)),
        (lambda x, ids: lite.build_op("embedding_lookup", ids, x), (5, 4, 6, 3)),
        (lambda x, ids: lite.build_op("segment_sum", x, ids), (None, 4, 6, 3)),
        (lambda x, ids: lite.build_op("l2_pool_2d", x, **POOL), (None, 2, 3, 3)),
        (lambda x, ids: lite.build_op("dilate", x, lite.vector([1, 2, 3, 1]), lite.constant(0, F32)), (None, 7, 16, 3)),
        (lambda x, ids: lite.build_results("hashtable_lookup", [ids, ids, x], [F32, I32])[0], (5, 4, 6, 3)),
    ],
)
def test_the_builder_infers_result_types(body, expected):
    function = func.define_function(
        func.create_module(), "main", [Tensor((None, 4, 6, 3), F32), Tensor((5,), I32)], body
    )
    assert function.body.terminator.operands[0].type == Tensor(expected, F32)


def test_the_verifier_accepts_a_stale_declared_shape():
    def build_body(x):
        stale = build_value("tfl.abs", x, type=Tensor((), F32))
        return build_value("tfl.matrix_diag", stale, type=Tensor((), F32))

    module = func.create_module()
    function = func.define_function(module, "main", [Tensor((2, 3), F32)], build_body)
    verify(module)
    assert tfl.infer_result_types(function.body.first) == [Tensor((2, 3), F32)]


def test_every_elementwise_row_names_its_shape_function():
    names = {name for name, row in OPS.items() if name.startswith("tfl.") and Trait.ELEMENTWISE in row.traits}
    assert names <= tfl.SHAPE_FUNCTIONS.keys()


def test_builtin_codes_are_unique():
    assert len(BUILTINS) == len(BUILTIN_OF)

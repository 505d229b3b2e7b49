import re

import pytest

from tensorkiln.errors import ModelError, RequirementError
from tensorkiln.formats.mlir.parser import parse_module
from tensorkiln.ir.constraints import check_operand_types, parse_operand
from tensorkiln.ir.types import F32, I32, Tensor


def check_shapes(declaration, shapes):
    check_operand_types(list(map(parse_operand, declaration.split())), [Tensor(shape, I32) for shape in shapes])


@pytest.mark.parametrize(
    ("declaration", "shapes"),
    [
        ("boxes[n,4] scores[n]", [(3, 4), (3,)]),
        ("boxes[n,4] scores[n]", [(None, 4), None]),
        ("matrix[...,m,m]", [(5, 2, 2)]),
        ("x paddings:int[rank,2]", [(7, 8, 9), (3, 2)]),
        ("parts*[_] axis[]", [(1,), (2,), ()]),
    ],
)
def test_matching_shapes_pass(declaration, shapes):
    assert check_shapes(declaration, shapes) is None


@pytest.mark.parametrize(
    ("declaration", "shapes", "expected"),
    [
        ("boxes[n,4] scores[n]", [(3, 4), (2,)], "'scores' must have shape [n] with n=3, got tensor<2xi32>"),
        ("matrix[...,m,m]", [(2,)], "'matrix' must have shape [..., m, m], got tensor<2xi32>"),
        ("x paddings[rank,2]", [(7,), (3, 2)], "with rank=1, got tensor<3x2xi32>"),
        ("parts*[_] axis[]", [(1,), (2, 2), ()], "'parts' must have shape [_]"),
        ("x:float", [()], "'x' must have float elements, got tensor<i32>"),
    ],
)
def test_the_error_reports_the_values(declaration, shapes, expected):
    with pytest.raises(RequirementError, match=re.escape(expected)):
        check_shapes(declaration, shapes)


def test_the_verifier_checks_attribute_kinds():
    type = Tensor((2,), F32)
    text = f'func.func @f(%x: {type}) {{ %0 = "tf.Einsum"(%x) {{equation = 3}} : ({type}) -> {type}  return }}'
    with pytest.raises(ModelError, match="the attribute equation must be a string, got 3"):
        parse_module(text)

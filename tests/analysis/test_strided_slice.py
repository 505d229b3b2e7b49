import numpy as np
import pytest

from tensorkiln.analysis.strided_slice import Masks, decode_slices, infer_sliced_shape
from tensorkiln.errors import RequirementError

X = np.arange(120).reshape(4, 5, 6)


@pytest.mark.parametrize(
    ("bounds", "masks", "expected"),
    [
        (([1], [3], [1]), Masks(), X[1:3]),
        (([9, 4], [-1, 9], [2, -2]), Masks(begin=1, end=2), X[:-1:2, 4::-2]),
        (([0, -2], [0, 0], [0, 1]), Masks(ellipsis=1, new_axis=1, shrink_axis=2), X[..., -2]),
        (([0, 2, 0, 0], [0] * 4, [1] * 4), Masks(ellipsis=4, new_axis=9, shrink_axis=2), X[None, 2, ..., None]),
    ],
)
def test_slices_match_numpy(bounds, masks, expected):
    index = [
        None if part.axis is None else part.begin if part.is_shrunk else slice(part.begin, part.end, part.stride)
        for part in decode_slices(X.ndim, *bounds, masks)
    ]
    np.testing.assert_array_equal(X[*index], expected, strict=True)
    assert infer_sliced_shape(X.shape, *bounds, masks) == expected.shape


def test_an_unknown_bound_yields_a_dynamic_dimension_unless_it_is_masked():
    shape = infer_sliced_shape((4, 5, None, 7), (None, None, 0), (3, 3, 2), (1, 1, 1), Masks(begin=2))
    assert shape == (None, 3, None, 7)


@pytest.mark.parametrize(
    ("strides", "masks", "message"),
    [
        ([1, 0], Masks(new_axis=1), "position 1 must not be 0"),
        ([1, 1], Masks(ellipsis=3), "more than one ellipsis"),
        ([1, 1], Masks(), "2 indices exceed rank 1"),
        ([1], Masks(), "2 begins, 2 ends, 1 strides"),
    ],
)
def test_invalid_bounds_are_rejected(strides, masks, message):
    with pytest.raises(RequirementError, match=message):
        decode_slices(1, [0, 0], [1, 1], strides, masks)

"""Generating random arrays, and comparing outputs."""

import numpy as np

from tensorkiln.ir.types import get_scalar_type


def generate_sample(rng, shape, dtype=np.float32, deviation=1, wide_integer_limit=None):
    """Floats are normal. Integers span their range, or up to `wide_integer_limit` if they have 32 bits or more."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        if wide_integer_limit is not None and dtype.itemsize >= 4:
            low, high = max(low, -wide_integer_limit), wide_integer_limit
        return np.asarray(rng.integers(low, high, shape, np.int64 if low else np.uint64, endpoint=True), dtype)
    values = rng.normal(0, deviation, shape)
    return np.asarray(values + 1j * rng.normal(0, deviation, shape) if dtype.kind == "c" else values).astype(dtype)


def assert_outputs_equal(actual_outputs, expected_outputs, tolerance=0):
    """Floats may differ by `tolerance` times the largest finite expected magnitude. Other types must be equal."""
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if tolerance and expected.dtype.kind in "fc":
            max_magnitude = float(np.abs(expected[np.isfinite(expected)]).max(initial=1e-6))
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max_magnitude)
        elif expected.dtype.kind in "Vf":  # NumPy's comparison does not recognize NaN in the types of ml_dtypes
            wide_dtype = get_scalar_type(expected.dtype).arithmetic.dtype
            np.testing.assert_array_equal(actual.astype(wide_dtype), expected.astype(wide_dtype))
        else:
            np.testing.assert_array_equal(actual, expected)

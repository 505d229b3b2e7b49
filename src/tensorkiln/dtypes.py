"""NumPy's dtypes by name, including those of `ml_dtypes`, which is slow to import."""

from typing import Any

import numpy as np


def get_dtype(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)

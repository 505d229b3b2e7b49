import os

import numpy as np
import pytest


@pytest.fixture(params=range(int(os.environ.get("TENSORKILN_SEEDS", 3))))
def rng(request):
    """A seeded generator. TENSORKILN_SEEDS sets the number of seeds per test (default 3)."""
    return np.random.default_rng(request.param)

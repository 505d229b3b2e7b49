"""Building a module from a Python function."""

import numpy as np

from tensorkiln.dialects import func
from tensorkiln.ir import verify
from tensorkiln.ir.types import F32, Tensor, get_tensor_type


def build_module(body, *arguments, element=F32):
    """Returns a verified module whose `main` is `body`. Each argument is an array, or a shape tuple for `element`."""
    module = func.create_module()
    types = [Tensor(x, element) if isinstance(x, tuple) else get_tensor_type(np.asarray(x)) for x in arguments]
    func.define_function(module, "main", types, body)
    verify(module)
    return module

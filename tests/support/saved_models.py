"""A small SavedModel whose signatures share variables."""

import numpy as np

from support.graphs import F32, Graph, Shape, write_saved_model


def write_accumulator(directory, scale=2):
    """`add` adds `scale * x` to a total. `serving_default` reads the total and adds `scale * x`."""
    g = Graph()
    x = g.input("x", [None])
    factor, total = (g.VarHandleOp(name=name, dtype=F32, shape=Shape([1])) for name in ("scale", "total"))
    scaled = g.Mul(x, g.ReadVariableOp(factor, dtype=F32))
    added = g.ReadVariableOp(
        total, "^" + g.AssignAddVariableOp(total, g.Sum(scaled, g.const([0], np.int32), keep_dims=True)), dtype=F32
    )
    signatures = {
        "serving_default": ({"x": "x:0"}, {"y": g.AddV2(scaled, g.ReadVariableOp(total, dtype=F32))}),
        "add": ({"x": "x:0"}, {"total": added}),
        "unsupported": ({"x": "x:0"}, {"y": g.VendorOp(x, T=F32)}),
    }
    write_saved_model(directory, g, signatures, {"scale": np.float32([scale]), "total": np.float32([10])})
    return directory

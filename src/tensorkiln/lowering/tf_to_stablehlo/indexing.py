"""Scatters whose combiner is not addition."""

from typing import Any

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value, create_op
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()
COMBINERS: dict[str, Any] = {
    "tf.TensorScatterUpdate": lambda old, new: new,
    "tf.TensorScatterMin": "minimum",
    "tf.TensorScatterMax": "maximum",
}


@RULES.op("TensorScatterUpdate TensorScatterMin TensorScatterMax")
def _lower_scatter(op: Operation, x: Value, indices: Value, updates: Value) -> Results:
    indices = indices if indices.rank > 1 else hlo.expand_dims(indices, 1)
    indexed = tuple(range(indices.shape[-1]))
    require(
        updates.shape == indices.shape[:-1] + x.shape[len(indexed) :],
        f"updates of shape {updates.shape} do not match indices of shape {indices.shape} into {x.shape}",
    )
    if op["bad_indices_policy"] != "IGNORE":
        is_in_bounds = (indices >= 0) & (indices < np.array(x.shape[: len(indexed)]))
        hlo.check(is_in_bounds, f"an index at {op.location} is outside the shape {x.shape}")
    attributes = {
        "update_window_dims": tuple(range(indices.rank - 1, updates.rank)),
        "inserted_window_dims": indexed,
        "scatter_dims_to_operand_dims": indexed,
        "index_vector_dim": indices.rank - 1,
    }
    combine = hlo.build_scalar_body([x.element] * 2, COMBINERS[op.name])
    return create_op("stablehlo.scatter", [x, indices, updates], None, attributes, [combine]).results

"""Tensors with one extent that is known only when the model runs: a count from the data, or a length."""

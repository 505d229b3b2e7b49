"""Converts TensorFlow graphs to functions on dense tensors, with structured control flow."""

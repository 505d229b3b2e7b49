"""The generators of the regular kernels: map, reduce, contraction and window."""

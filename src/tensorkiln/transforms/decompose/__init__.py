"""Decompositions of ops that the kernel generators do not support."""

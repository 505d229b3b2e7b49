"""Simplification of StableHLO, and canonicalization for the kernel generators."""

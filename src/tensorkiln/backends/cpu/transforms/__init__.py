"""Target-dependent rewrites of StableHLO into the forms that the kernel generators support."""

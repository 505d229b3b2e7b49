"""Target-independent code generation: from StableHLO through dispatches and kernels to machine code."""

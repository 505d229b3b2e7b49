"""Reader for MLIR bytecode that contains VHLO, the versioned StableHLO dialect (a "portable artifact")."""

"""Declaring a dialect's ops on first use, since the large tables are slow to import."""

# ruff: noqa: F401


def declare_dialect(name: str) -> None:
    match name:
        case "arith":
            import tensorkiln.dialects.arith
        case "k":
            import tensorkiln.dialects.kernel
        case "tf":
            import tensorkiln.dialects.tf
        case "tf_executor":
            import tensorkiln.dialects.tf.executor_ops
        case "tfl":
            import tensorkiln.dialects.tfl

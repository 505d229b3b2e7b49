"""The generated runtime: contexts, threads, tracing and the C entry points."""

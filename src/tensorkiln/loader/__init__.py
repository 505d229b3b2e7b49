"""Finding and calling compiled libraries, without importing the compiler."""

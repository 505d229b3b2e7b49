"""The ELF linker, and the other files that `compile` writes."""

"""The pass table, the pass manager, and the pipelines from a model file to a library."""

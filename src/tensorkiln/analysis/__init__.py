"""Abstract interpretation of integer tensors: constants, symbols with offsets, and intervals.

`domain` is the abstract domain and `interpreter` the traversal. `tensorflow` (for `tf` and `tfl`) and `stablehlo` each
hold a table of transfer functions and the queries that use it. They refer to ops by name and import only `ir`, so the
dialects' shape functions can call them.
"""

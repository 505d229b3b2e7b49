"""MLIR text: `parser.parse_module`, `printer.print_op`, and `reader.read_model` for a model."""

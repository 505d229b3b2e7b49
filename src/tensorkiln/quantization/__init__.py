"""Post-training quantization of `tfl` modules."""

"""Export to .tflite and MLIR, with quantization and validation."""

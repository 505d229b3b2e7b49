"""Passes that optimize a module for export as a .tflite file."""

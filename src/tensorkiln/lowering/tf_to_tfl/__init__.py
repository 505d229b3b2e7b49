"""Lowers `tf` to `tfl`, preserving dynamic dimensions.

`exact` has the rules that every pipeline uses. The remaining ops are lowered by `tf_to_stablehlo` when a model is
compiled, and by `portable` when it is written as a `.tflite` file.
"""

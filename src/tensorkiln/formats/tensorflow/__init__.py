"""TensorFlow's SavedModels, checkpoints and GraphDefs."""

from tensorkiln.formats.tensorflow.reader import read_model, read_signature

__all__ = ["read_model", "read_signature"]

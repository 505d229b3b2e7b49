"""Drop-in replacements for LiteRT's Interpreter and TensorFlow's TFLiteConverter."""

from typing import TYPE_CHECKING

from tensorkiln.lite.interpreter import Interpreter, OpResolverType, SignatureRunner, load_delegate

if TYPE_CHECKING:
    from tensorkiln.lite.converter import OpsSet, Optimize, RepresentativeDataset, TargetSpec, TFLiteConverter

__all__ = [
    "Interpreter", "OpResolverType", "OpsSet", "Optimize", "RepresentativeDataset", "SignatureRunner",
    "TFLiteConverter", "TargetSpec", "load_delegate",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The converter is imported on first use, so that running a model avoids its import time."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import tensorkiln.lite.converter as converter

        return getattr(converter, name)

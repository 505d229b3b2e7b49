"""An optimizing compiler for TensorFlow-family models."""

from typing import TYPE_CHECKING

from tensorkiln.errors import Error, InputError, InternalError, ModelError, UnsupportedError

if TYPE_CHECKING:
    from tensorkiln.compiler.c_library import compile
    from tensorkiln.compiler.opt import opt
    from tensorkiln.converter.conversion import convert
    from tensorkiln.model import Model, load

__version__ = "0.1.0"
__all__ = [
    "Error", "InputError", "InternalError", "Model", "ModelError", "UnsupportedError",
    "compile", "convert", "load", "opt",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imports on first use, so that running a cached model does not load the compiler."""
        match name:
            case "Model" | "load":
                import tensorkiln.model as module
            case "compile":
                import tensorkiln.compiler.c_library as module
            case "convert":
                import tensorkiln.converter.conversion as module
            case "opt":
                import tensorkiln.compiler.opt as module
            case "lite":
                import tensorkiln.lite as module

                return module
            case _:
                raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""The exceptions of tensorkiln, and the boundary between a fault of the model and a bug in the compiler."""

import contextlib
from collections.abc import Iterator

MAX_NOTE_COUNT = 8


class Error(Exception):
    """The base class of all expected errors."""


class ModelError(Error):
    """The model is missing, corrupt or inconsistent."""


class UnsupportedError(ModelError):
    """The model is valid but needs a feature that tensorkiln does not implement."""


class InputError(Error):
    """An argument or an input tensor does not match the model."""


class RequirementError(ValueError):
    """An op's operands or attributes fail an explicit check. A caller that has the op converts it to a ModelError.

    It is the only exception that may be so converted. One that reaches a public function is an InternalError.
    """


class InternalError(RuntimeError):
    """A bug in tensorkiln. `__cause__` is the original exception. It is not an `Error`, so no fallback catches it."""


@contextlib.contextmanager
def report_internal_errors() -> Iterator[None]:
    """Raises InternalError from any unexpected exception. Its message includes the exception's innermost notes."""
    try:
        yield
    except Error, InternalError, MemoryError, OSError:
        raise
    except Exception as error:
        summary = f"internal error, which is a bug in tensorkiln: {type(error).__name__}: {error}"
        raise InternalError("\n  ".join([summary, *getattr(error, "__notes__", ())[:MAX_NOTE_COUNT]])) from error


def add_context(error: Exception, context: str) -> None:
    """Records what the compiler was doing, for the InternalError that an unexpected exception becomes."""
    if not isinstance(error, Error):
        error.add_note(context)

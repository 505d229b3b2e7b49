"""Ctrl-C during a native loop.

Python runs its signal handlers only between bytecodes. So while the main thread runs a model that has a loop, the
library installs its own handler, which sets the flag that loops poll. A custom SIGINT handler is never replaced.
"""

import ctypes
import functools
from _signal import SIGINT, default_int_handler, getsignal  # type: ignore[import-not-found]  # `signal` wraps slowly
from collections.abc import Callable
from threading import get_ident, main_thread

from tensorkiln.loader.abi import INTERRUPTED
from tensorkiln.loader.library import Library


def make_interruptible(run_uninterruptibly: Callable[[], int], library: Library, frame: int) -> Callable[[], int]:
    set_handler = ctypes.cast(ctypes.pythonapi.PyOS_setsig, ctypes.c_void_p)
    run_interruptibly = functools.partial(
        library.get_function("run_interruptibly"), ctypes.c_void_p(frame), set_handler
    )

    def run_model() -> int:
        can_install_handler = get_ident() == main_thread().ident and getsignal(SIGINT) is default_int_handler
        status: int = run_interruptibly() if can_install_handler else run_uninterruptibly()
        if status == INTERRUPTED:
            raise KeyboardInterrupt
        return status

    return run_model

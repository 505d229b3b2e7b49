"""Running pipelines of passes.

Three environment variables apply to every pass. TENSORKILN_VERIFY=1 verifies the module after it, TENSORKILN_TIME=1
prints its time, and TENSORKILN_DUMP=name,... (or `all`) prints the module after it.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from tensorkiln.errors import add_context
from tensorkiln.ir import Operation, verify

type Pipeline = tuple[Pass, ...]
type Observer = Callable[[str, Operation], None]
_OBSERVERS: ContextVar[tuple[Observer, ...]] = ContextVar("pass observers", default=())


class Pass(NamedTuple):
    name: str
    body: Callable[[Operation], None] | Pipeline  # changes the module in place
    summary: str
    condition: Callable[[Operation], bool] | None = None  # if it is false, the pass is skipped


@contextlib.contextmanager
def observe_passes(observer: Observer) -> Iterator[None]:
    """Calls `observer` after each pass, with its name and the module."""
    token = _OBSERVERS.set((*_OBSERVERS.get(), observer))
    try:
        yield
    finally:
        _OBSERVERS.reset(token)


@contextlib.contextmanager
def measure_phase(name: str) -> Iterator[None]:
    """Times a pass or another phase of compilation, and names it in any internal error."""
    start = time.perf_counter()
    try:
        yield
    except Exception as error:
        add_context(error, f"in the pass {name}")
        raise
    if os.environ.get("TENSORKILN_TIME"):
        print(f"{(time.perf_counter() - start) * 1e3:9.1f} ms  {name}", file=sys.stderr)


def run_pipeline(module: Operation, pipeline: Iterable[Pass]) -> None:
    for name, body, _, condition in pipeline:
        if condition and not condition(module):
            continue
        with measure_phase(name):
            if callable(body):
                body(module)
            else:
                run_pipeline(module, body)
        if {name, "all"} & set(os.environ.get("TENSORKILN_DUMP", "").split(",")):
            from tensorkiln.formats.mlir.printer import print_op

            print(f"// After {name}\n{print_op(module)}", file=sys.stderr)
        if os.environ.get("TENSORKILN_VERIFY"):
            verify(module)
        for observer in _OBSERVERS.get():
            observer(name, module)

"""A progress indicator on a terminal, shown after one second."""

import contextlib
import sys
import threading
from collections.abc import Iterator

DELAY_SECONDS, REFRESH_SECONDS = 1.0, 0.2


@contextlib.contextmanager
def show_progress(label: str) -> Iterator[None]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    from tqdm import tqdm

    finished = threading.Event()
    with tqdm(desc=label, bar_format="{desc} ... {elapsed}", delay=DELAY_SECONDS, miniters=0, leave=False) as bar:

        def refresh_bar() -> None:
            while not finished.wait(REFRESH_SECONDS):
                bar.update(0)

        refresh_thread = threading.Thread(target=refresh_bar, daemon=True)
        refresh_thread.start()
        try:
            yield
        finally:
            finished.set()
            refresh_thread.join()

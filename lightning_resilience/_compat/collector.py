"""Keeps garbage collections out of those of CPython 3.11's functions that break if another thread runs meanwhile."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing = threading.RLock()
# Or a loader worker could be forked with the collector off for good.
os.register_at_fork(before=_pausing.acquire, after_in_parent=_pausing.release, after_in_child=_pausing.release)


@contextmanager
def collector_paused() -> Iterator[None]:
    """A collection runs finalizers, and so lets other threads in."""
    with _pausing:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()

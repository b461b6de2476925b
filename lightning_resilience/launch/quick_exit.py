"""Ends a rank that has died of an exception without Python's finalization, which takes seconds to free every object."""

import atexit
import ctypes
import io
import os
import sys
from contextlib import suppress

from lightning_resilience.launch.fork_hazards import objects_of


def skip_finalization() -> None:
    """In an exit handler. The others still run."""
    final = getattr(sys, "last_value", None)
    status = final.code if isinstance(final, SystemExit) else 1 if isinstance(final, Exception) else None
    if isinstance(status, int):
        atexit.register(id, _Exit(status))


class _Exit:
    """`atexit` lets go of it after the last handler. Any later, a frozen thread might hold a file's lock for ever."""

    def __init__(self, status: int) -> None:
        self._status = status & 0xFF

    def __del__(self) -> None:
        try:
            _close_files()
        finally:
            os._exit(self._status)


def _close_files() -> None:
    """As their finalizers would. Text goes before the compressor that it writes to, and that before its file."""
    files = objects_of(io.IOBase.__base__ or io.IOBase)  # the native base, which no class's hooks can slow down
    layers: dict[type, int] = {io.TextIOWrapper: 0, io.BufferedWriter: 2, io.BufferedRandom: 2, io.FileIO: 3}
    for file in sorted(files, key=lambda found: layers.get(type(found), 1)):
        with suppress(Exception):
            if file.writable():
                file.close()
    ctypes.CDLL(None).fflush(None)

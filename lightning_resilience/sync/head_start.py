"""Lightning's launcher starts the other ranks only at `fit`, so they replay what rank 0 did before it."""

import os
import tempfile
from collections import deque
from contextlib import suppress
from typing import IO, Any

from lightning_resilience._util import serialization

_VARIABLE = "LIGHTNING_RESILIENCE_HEAD_START"
# A process that never launches others must not fill the disk.
_MOST_RECORDS, _MOST_BYTES = 10_000, 512 * 2**20

_log: IO[bytes] | None = None
_records = 0
_replay: deque[tuple[str, Any]] | None = None


def record(name: str, outcome: object) -> None:
    """Called by a process that is alone, and may yet turn out to be rank 0."""
    global _log, _records
    if "LOCAL_RANK" in os.environ or _records >= _MOST_RECORDS or (_log and _log.tell() > _MOST_BYTES):
        return
    with suppress(OSError):
        _log = _log or tempfile.NamedTemporaryFile(prefix="lightning-resilience-", buffering=0)  # noqa: SIM115
        os.environ[_VARIABLE] = _log.name
        _log.write(serialization.dumps((name, outcome)))
        _records += 1


def replay(name: str) -> tuple[Any] | None:
    """In a rank that Lightning launched: rank 0's outcome of this call, if it made it before the launch."""
    global _replay
    if _replay is None:
        _replay = deque()
        if _log is None and os.environ.get("LOCAL_RANK", "0") != "0" and "RANK" not in os.environ:
            with suppress(KeyError, OSError, EOFError), open(os.environ[_VARIABLE], "rb") as file:
                while True:
                    _replay.append(serialization.PlainUnpickler(file).load())
    while _replay:  # rank 0 may have made calls that this rank does not
        recorded, outcome = _replay.popleft()
        if recorded == name:
            return (outcome,)
    return None


def forget() -> None:
    """From here on all ranks run side by side."""
    global _replay, _records
    _replay, _records = deque(), _MOST_RECORDS


def discard() -> None:
    """The script is about to be run again from its top, on every rank."""
    os.environ.pop(_VARIABLE, None)
    if _log is not None:
        _log.close()

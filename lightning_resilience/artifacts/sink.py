"""The file that a download is written to, across its attempts."""

import hashlib
import threading
from typing import BinaryIO

from lightning_resilience.artifacts.progress import Progress


class Cancelled(Exception):
    """Nobody wants the download any more."""

    pass


class Sink:
    """The file that a download goes into."""

    def __init__(self, file: BinaryIO, progress: Progress, cancelled: threading.Event, *, hashes: bool) -> None:
        self.received = 0
        self.total: int | None = None
        #: What tells this version of the remote file from another. Without one a transfer can't be continued.
        self.version: str | None = None
        self._file, self._progress, self._cancelled = file, progress, cancelled
        self._digest = hashlib.sha256() if hashes else None

    def begin(self, version: str | None, total: int | None) -> None:
        """Drop what there is."""
        self.received, self.version, self.total = 0, version, total
        self._digest = self._digest and hashlib.sha256()
        self._file.seek(0)
        self._file.truncate()

    def write(self, data: bytes) -> None:
        if self._cancelled.is_set():
            raise Cancelled
        self._file.write(data)
        if self._digest:
            self._digest.update(data)
        self.received += len(data)
        self._progress.show(self.received, self.total)

    def check_whole(self) -> None:
        if self.total is not None and self.received != self.total:
            raise ConnectionError(f"got {self.received} of {self.total} bytes")

    def kept(self) -> int:
        """The bytes that the next attempt need not fetch again."""
        return self.received if self.version else 0

    def sha256(self) -> str | None:
        return self._digest.hexdigest() if self._digest else None

"""Says in the cache who is downloading an entry, so that others wait. It saves traffic; nothing else depends on it."""

import json
import os
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning_resilience._util.processes import ProcessId, pid_namespace

_RENEWAL_INTERVAL = 1.0
#: A lease that has not changed for this long is taken over. Long enough for a network file system's caches.
SILENCE = 30.0
_ABANDONED_AFTER = 24 * 3600.0


class DownloadLease:
    """One contender's view of an entry's lease. Not `flock`, which some cluster file systems refuse or fake."""

    def __init__(self, folder: Path) -> None:
        #: Unique to this contender.
        self.token = secrets.token_hex(8)
        #: The tokens of the holders that it has seen at work.
        self.holders_seen: set[str] = set()
        self._folder, self._path = folder, folder / "lease"
        self._last_contents: bytes | None = None
        self._last_change = 0.0

    def is_held(self, now: float) -> bool:
        """Whether somebody is at work. `now` is on the caller's clock, since hosts' clocks differ."""
        try:
            contents = self._path.read_bytes()
        except OSError:
            return False
        if contents != self._last_contents:
            self._last_contents, self._last_change = contents, now
        holder_is_dead = False
        with suppress(ValueError):  # caught while it was being written
            token, namespace, process, _ = json.loads(contents)
            self.holders_seen.add(token)
            holder_is_dead = namespace == pid_namespace() and ProcessId(*process).state() == "exited"
            if holder_is_dead:
                shutil.rmtree(self._folder / f"work-{bytes.fromhex(token).hex()}", ignore_errors=True)
        if holder_is_dead or now - self._last_change > SILENCE:
            self._path.unlink(missing_ok=True)
            return False
        return True

    def take(self) -> bool:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            return False
        return True

    @contextmanager
    def holding(self) -> Iterator[Path]:
        """After `take`. Yields a folder to work in, which is gone afterwards."""
        work, released = self._folder / f"work-{self.token}", threading.Event()
        identity = [self.token, pid_namespace(), ProcessId.of(os.getpid())]

        def renew() -> None:
            with suppress(OSError):
                os.pwrite(self._descriptor, json.dumps([*identity, f"{time.time():020.3f}"]).encode(), 0)
                os.close(os.dup(self._descriptor))  # a network file system sends a file's changes when it is closed

        def keep_renewing() -> None:
            while not released.wait(_RENEWAL_INTERVAL):
                renew()

        renew()
        renewer = threading.Thread(target=keep_renewing, name="resilience-lease", daemon=True)
        renewer.start()
        try:
            self._remove_abandoned_work()
            work.mkdir()
            yield work
        finally:
            released.set()
            renewer.join()
            shutil.rmtree(work, ignore_errors=True)
            with suppress(OSError):
                if os.path.samestat(os.fstat(self._descriptor), self._path.stat()):  # not if it was taken over
                    self._path.unlink()
            os.close(self._descriptor)

    def _remove_abandoned_work(self) -> None:
        for work in self._folder.glob("work-*"):
            with suppress(OSError):
                if time.time() - max(path.stat().st_mtime for path in (work, *work.iterdir())) > _ABANDONED_AFTER:
                    shutil.rmtree(work)

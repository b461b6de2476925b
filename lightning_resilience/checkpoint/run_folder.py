"""The folder in which a run keeps its checkpoints and incidents."""

import errno
import fcntl
import json
import os
import re
import secrets
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from lightning_resilience.diagnosis.incident import Incident
from lightning_resilience.files import PARTIAL_SUFFIX, write_whole

FORMAT = 1
KEPT_CHECKPOINTS = 2
_CHECKPOINT_NAME = re.compile(r"step-(\d+)-(\d+)\.ckpt")


class Checkpoint(NamedTuple):
    serial: int
    step: int
    path: Path


def check_writable(root: str | os.PathLike[str]) -> Path:
    """Refuse now a folder that would fail when it matters. Creates nothing."""
    remedy = "Give a local, writable folder as ResilienceCallback(dirpath=...) or Trainer(default_root_dir=...)."
    if "://" in os.fspath(root):
        raise ValueError(f"Recovery checkpoints can't be kept at a URL such as {os.fspath(root)}. {remedy}")
    path = Path(root).expanduser().absolute()
    try:
        existing = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
        with tempfile.TemporaryFile(dir=existing, buffering=0) as probe:
            probe.write(b"probe")
    except OSError as error:
        raise OSError(f"Recovery checkpoints can't be written to {path}: {error.strerror}. {remedy}") from None
    return path


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: int | None = None

    @classmethod
    def open(cls, root: Path, name: str, *, resume: bool) -> "RunFolder":
        """The latest run of that name if it is unfinished and no live job has it, or else a new one."""
        root.mkdir(parents=True, exist_ok=True)
        pattern = re.compile(rf"{re.escape(name)}(?:@(\d+))?")
        taken = sorted(int(match[1] or 1) for entry in os.listdir(root) if (match := pattern.fullmatch(entry)))

        def numbered(number: int) -> "RunFolder":
            return cls(root / (name if number == 1 else f"{name}@{number}"))

        for folder in map(numbered, reversed(taken if resume else [])):
            if folder.acquire():
                if not folder.record()["finished"]:
                    return folder
                folder.close()
                break
        number = max(taken, default=0)
        while True:
            number += 1
            with suppress(FileExistsError):
                (folder := numbered(number)).path.mkdir()
                if folder.acquire():
                    return folder

    def acquire(self) -> bool:
        """Take the folder for this job, unless another live one has it."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by loader workers
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # any other: this file system has no locks
                self.close()
                return False
        if not (self.path / "run.json").exists():
            self._update()
        for partial in self.path.glob(f"checkpoints/.step-*{PARTIAL_SUFFIX}"):  # of a save that was killed
            partial.unlink(missing_ok=True)
        return True

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def record(self) -> dict[str, Any]:
        path = self.path / "run.json"
        try:
            record: dict[str, Any] = json.loads(path.read_bytes())
            found = record["format"]
        except FileNotFoundError:
            return {"format": FORMAT, "finished": False, "fired": {}}
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged ({error}). Delete that file to resume from the checkpoints.") from None
        if found != FORMAT:
            raise ValueError(f"{path} has format {found}, and this release reads format {FORMAT}. Upgrade the package.")
        return record

    def mark_finished(self, finished: bool = True) -> None:
        self._update(finished=finished)

    def _update(self, **changes: object) -> None:
        record = self.record() | changes
        with write_whole(self.path / "run.json") as file:
            file.write(json.dumps(record, indent=1).encode())

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        matches = ((_CHECKPOINT_NAME.fullmatch(path.name), path) for path in self.path.glob("checkpoints/*.ckpt"))
        return sorted(Checkpoint(int(match[2]), int(match[1]), path) for match, path in matches if match)

    def newest(self) -> Checkpoint | None:
        return max(self.checkpoints(), default=None)

    def newest_step(self) -> int | None:
        newest = self.newest()
        return None if newest is None else newest.step

    def add_checkpoint(self, step: int, serial: int, write: Callable[[BinaryIO], None]) -> None:
        (self.path / "checkpoints").mkdir(parents=True, exist_ok=True)
        with write_whole(self.path / "checkpoints" / f"step-{step:08d}-{serial}.ckpt") as file:
            write(file)
        self.remove_checkpoints(keep=KEPT_CHECKPOINTS)

    def remove_checkpoints(self, keep: int = 0) -> None:
        for checkpoint in self.checkpoints()[::-1][keep:]:
            checkpoint.path.unlink(missing_ok=True)

    def add_incident(self, incident: Incident) -> Path:
        """Store it, and lengthen the default deadline that fired for the rest of the run."""
        when = time.strftime("%Y%m%dT%H%M%S", time.gmtime(incident.time)) + f".{int(incident.time % 1 * 1000):03d}Z"
        path = self.path / "incidents" / f"{when}-{incident.kind}-{secrets.token_hex(2)}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_whole(path) as file:
            file.write(incident.encode())
        if name := incident.default_timeout:
            fired = self.record()["fired"]
            self._update(fired=fired | {name: fired.get(name, 0) + 1})
        return path

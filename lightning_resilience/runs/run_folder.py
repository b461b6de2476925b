"""The folder in which a run keeps its record, its incidents and its checkpoints."""

import errno
import fcntl
import json
import os
import re
import secrets
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_resilience._util.console import say
from lightning_resilience._util.files import read_bytes, write_bytes
from lightning_resilience.diagnosis.incident import Incident, read_incident, read_incidents
from lightning_resilience.runs.checkpoint_files import CheckpointFiles
from lightning_resilience.runs.lease import Lease
from lightning_resilience.runs.record import RECORD_NAME, RunRecord, encode_record, parse_record
from lightning_resilience.runs.storage import Root, Storage, retried


class RunFolder:
    """With a URL, the local folder is a working copy: all is written here first, and uploaded by `secure`."""

    def __init__(self, path: Path, url: str | None = None) -> None:
        self.path, self.url = path, url
        self._remote = Storage(url) if url else None
        self.checkpoints = CheckpointFiles(path / "checkpoints", Storage(f"{url}/checkpoints") if url else None)
        self.lease: Lease | None = None
        self._lock: int | None = None
        self._named: set[str] = set()

    def encode(self) -> str:
        return json.dumps([str(self.path), self.url])

    @classmethod
    def decode(cls, text: str | bytes) -> "RunFolder":
        path, url = json.loads(text)
        return cls(Path(path), url)

    @classmethod
    def all_named(cls, root: Root, name: str) -> dict[int, "RunFolder"]:
        """By their numbers, the latest first."""
        pattern = re.compile(rf"{re.escape(name)}(?:@(\d+))?")
        entries = Storage(root.url).names() if root.url else os.listdir(root.path)
        taken = sorted((int(match[1] or 1) for entry in entries if (match := pattern.fullmatch(entry))), reverse=True)
        return {number: cls.numbered(root, name, number) for number in taken}

    @classmethod
    def numbered(cls, root: Root, name: str, number: int) -> "RunFolder":
        entry = name if number == 1 else f"{name}@{number}"
        return cls(root.path / entry, root.url and f"{root.url}/{entry}")

    def stored_record(self) -> RunRecord:
        """Before the folder is acquired, when a working copy may be out of date."""
        return self._parse(self._remote.read(RECORD_NAME)) if self._remote else self.record()

    def acquire(self, job: int, *, again: bool = False) -> bool:
        """Take the folder, unless another live job has it. `job` is the process that lasts as long as this one."""
        self.path.mkdir(parents=True, exist_ok=True)
        is_locked = not self._take_lock()
        has_copy = again and (self.path / RECORD_NAME).exists()
        try:
            lease = Lease(self._remote or Storage(str(self.path)), job)
            if not lease.begin(was_ours=again, is_locked=is_locked):
                self.close()
                return False
            self.lease = lease
            if is_locked:  # by a dead host, for good. Left so, it would pass for this host's at the next restart.
                (self.path / ".lock").unlink(missing_ok=True)
                self._take_lock()
            self._download_notes(keep_record=has_copy)
        except OSError as error:
            if not has_copy:
                raise
            say(f"going on with this host's copy of the run, since the storage fails: {error}")
        if not (self.path / RECORD_NAME).exists():
            self.update(upload=True, id=secrets.token_hex(8))
        self.checkpoints.remove_partial(is_restart=again)
        return True

    def _take_lock(self) -> bool:
        """Also true where the file system has no locks."""
        if self._lock is not None:
            os.close(self._lock)
        self._lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by loader workers
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        return True

    def _download_notes(self, *, keep_record: bool) -> None:
        if (remote := self._remote) is None:
            return
        if not keep_record:
            record = remote.read(RECORD_NAME)
            is_another = self._parse(record)["id"] != self.record()["id"] if record else not remote.names("checkpoints")
            if is_another:
                self.clear()  # the user has deleted that run there, to start afresh
            if record is not None:
                self._write(self.path / RECORD_NAME, record)
        for name in remote.names("incidents"):
            if name.endswith(".json") and not (self.path / "incidents" / name).exists():
                remote.download(f"incidents/{name}", self.path / "incidents" / name)

    def adopt_remnant(self, *, is_new: bool) -> None:
        """On a host that does not share rank 0's disk, and so has only checkpoints. Rank 0's host may be a new one."""
        if self.record()["id"]:
            return
        if self.record()["finished"]:  # an earlier run of this name
            self.clear()
        if is_new and "@" not in self.path.name and not self.checkpoints.local():
            later = re.compile(rf"{re.escape(self.path.name)}@(\d+)")
            numbered = [(int(m[1]), path) for path in self.path.parent.glob("*@*") if (m := later.fullmatch(path.name))]
            if numbered and not ((latest := max(numbered)[1]) / RECORD_NAME).exists():
                with suppress(OSError):
                    self.path.mkdir(exist_ok=True)
                    (latest / "checkpoints").rename(self.checkpoints.folder)

    def mark_remnant_finished(self) -> None:
        if self.path.exists() and not (self.path / RECORD_NAME).exists():
            self.update(finished=True)

    def is_finished_here(self) -> bool:
        with suppress(OSError, ValueError):
            return bool(self.record()["finished"])
        return False

    def clear(self) -> None:
        """Forget what this host has of another run of the same name."""
        for stale in (self.path / RECORD_NAME, *self.path.glob("incidents/*.json")):
            stale.unlink(missing_ok=True)
        self.checkpoints.remove_local()

    def close(self) -> None:
        if self.lease:
            self.lease.end()
            self.lease = None
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def record(self) -> RunRecord:
        return parse_record(read_bytes(self.path / RECORD_NAME), self.path / RECORD_NAME, self._name_damage)

    def _parse(self, data: bytes | None) -> RunRecord:
        return parse_record(data, f"{self.url}/{RECORD_NAME}", self._name_damage)

    def _name_damage(self, damage: str) -> None:
        """Once, by the rank that holds the folder."""
        if self.lease and damage not in self._named:
            self._named.add(damage)
            say(f"{damage} The run goes on without it.")

    def update(self, *, upload: bool = False, **changes: object) -> None:
        data = encode_record({**self.record(), **changes})
        self._write(self.path / RECORD_NAME, data)
        if upload and self._remote:
            self._remote.write(RECORD_NAME, data)

    @property
    def predicted(self) -> Path:
        """Says how far each rank has come in each `predict`."""
        return self.path / "predicted"

    def has_progress(self) -> bool:
        return self.checkpoints.newest() is not None or self.predicted.exists()

    def remove_progress(self) -> None:
        self.checkpoints.remove_local()
        shutil.rmtree(self.predicted, ignore_errors=True)

    def mark_finished(self, skippable: str | None = None) -> None:
        """Local checkpoints stay, for as long as the script may be run again to get further."""
        self.update(upload=True, finished=True, skippable=skippable or self.record()["skippable"])
        self._upload_incidents()
        self.checkpoints.remove_uploaded()

    def incidents(self) -> list[Incident]:
        return read_incidents(self.path, self._name_damage)

    def add_incident(self, incident: Incident, in_place_of: Path | None = None) -> Path | None:
        when = time.strftime("%Y%m%dT%H%M%S", time.gmtime(incident.time)) + f".{int(incident.time % 1 * 1000):03d}Z"
        path = in_place_of or self.path / "incidents" / f"{when}-{incident.kind}-{secrets.token_hex(2)}.json"
        try:
            self._write(path, incident.encode())
        except (OSError, ValueError) as error:
            say(f"the incident file could not be written ({error}), so keep this log.")
            return None
        return path

    def revise_divergence(self, **changes: Any) -> None:
        """Of the latest incident of that kind."""
        for path in sorted(self.path.glob("incidents/*-diverged-*.json"))[-1:]:
            self.add_incident(replace(read_incident(path), **changes), path)
            if self._remote:
                self._remote.upload(path, f"incidents/{path.name}")

    def remove_incident(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        if self._remote:
            self._remote.remove(f"incidents/{path.name}")

    def secure(self) -> None:
        """Make what this host has written outlast the host. It may take minutes, and says if it fails."""
        try:
            self.checkpoints.secure()
            self._upload_incidents()
            if self._remote and self.lease:
                self._remote.upload(self.path / RECORD_NAME, RECORD_NAME)
        except OSError as error:
            if self.record()["finished"]:  # its files have gone from under the upload
                return
            trouble = f"uploading to {self.url}" if self.url else "flushing the checkpoint to disk"
            say(f"{trouble} failed ({error}). The files stay in {self.path}, and the next save tries again.")

    def _upload_incidents(self) -> None:
        if self._remote:
            uploaded = self._remote.names("incidents")
            for path in self.path.glob("incidents/*.json"):
                if path.name not in uploaded and path.is_file():
                    self._remote.upload(path, f"incidents/{path.name}")

    @staticmethod
    def _write(path: Path, data: bytes) -> None:
        def attempt() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(path, data, durable=True)

        retried(attempt)

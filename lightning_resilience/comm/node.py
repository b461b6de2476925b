"""The folder in shared memory through which the ranks of one host see each other, dead or alive."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from lightning_resilience._util.files import read_bytes, write_bytes
from lightning_resilience._util.processes import ProcessId, pid_namespace
from lightning_resilience.comm.heartbeat import HeartbeatPage

_PREFIX = "lightning-resilience-"
# A container's /dev/shm may be 64 MB, which its DataLoaders need. The page cache outlives a process just as well.
_ROOMY_SHARED_MEMORY = 1 << 30


def scratch_root() -> Path:
    if chosen := os.environ.get("LIGHTNING_RESILIENCE_SCRATCH"):
        return Path(chosen)
    if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").total >= _ROOMY_SHARED_MEMORY:
        return Path("/dev/shm")
    return Path(tempfile.gettempdir())


def node_identity() -> str:
    """Equal for two ranks only if they can share a `Node`."""
    root = scratch_root().stat()
    return f"{pid_namespace()}/{root.st_dev}/{root.st_ino}"


def make_scratch(token: str, owners: list[ProcessId]) -> Path:
    """Create a private folder, and remove those of jobs that were killed before they could."""
    for record in scratch_root().glob(f"{_PREFIX}*/owners"):
        with suppress(OSError):
            if record.stat().st_uid == os.getuid():
                namespace, processes = json.loads(record.read_bytes())
                if namespace == pid_namespace() and all(ProcessId(*ids).state() == "exited" for ids in processes):
                    shutil.rmtree(record.parent)
    path = scratch_root() / f"{_PREFIX}{token}"
    path.mkdir(mode=0o700, exist_ok=True)
    write_bytes(path / "owners", json.dumps([pid_namespace(), owners]).encode())
    return path


class Node:
    """One Trainer call's view of the ranks on this host."""

    def __init__(self, path: Path, processes: Mapping[int, ProcessId]) -> None:
        self.path = path
        self.processes = dict(sorted(processes.items()))
        self.pages = {rank: HeartbeatPage(self.file("heartbeat", rank)) for rank in self.processes}

    def file(self, name: str, rank: int) -> Path:
        return self.path / f"{name}.{rank}"

    def write(self, key: str, value: bytes) -> None:
        write_bytes(self.path / key, value)

    def read(self, key: str) -> bytes | None:
        return read_bytes(f"{self.path}/{key}")  # at each step, where a `Path` is too slow

    def write_once(self, key: str, value: bytes) -> bytes:
        """Return the value of whoever wrote `key` first."""
        with tempfile.NamedTemporaryFile(dir=self.path, buffering=0) as draft, suppress(FileExistsError):
            draft.write(value)
            os.link(draft.name, self.path / key)
        return self.read(key) or value  # on a GPU a host may be so far ahead that it has removed the key again

    def finished(self, rank: int) -> bool:
        heartbeat = self.pages[rank].read()
        return heartbeat is not None and heartbeat.position.finished

    def died(self, rank: int) -> bool:
        """Whether the rank's process ended in the middle of this call."""
        # In this order: a rank that finishes and exits between the two looks has not died.
        return self.processes[rank].state() == "exited" and not self.finished(rank)

    def anyone_died(self) -> bool:
        return any(map(self.died, self.processes))

    def was_examined(self, rank: int) -> bool:
        return self.file("examined", rank).exists()

    def release(self, rank: int) -> None:
        """Say that `rank` is done with the folder. The last one removes it."""
        with suppress(FileNotFoundError):
            self.file("released", rank).touch()
        if all(self.file("released", r).exists() or p.state() == "exited" for r, p in self.processes.items()):
            shutil.rmtree(self.path, ignore_errors=True)

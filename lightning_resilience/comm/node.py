"""The folder in shared memory through which the ranks of one host see each other, dead or alive."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from lightning_resilience._util.processes import ProcessId, pid_namespace
from lightning_resilience.comm.heartbeat import HeartbeatPage
from lightning_resilience.comm.scratch import Scratch, remove_scratch, scratch_root


def node_identity() -> str:
    """Equal for two ranks only if they can share a `Node`."""
    root = scratch_root().stat()
    return f"{pid_namespace()}/{root.st_dev}/{root.st_ino}"


class Node(Scratch):
    """One Trainer call's view of the ranks on this host."""

    def __init__(self, path: Path, processes: Mapping[int, ProcessId]) -> None:
        super().__init__(path)
        self.processes = dict(sorted(processes.items()))
        self.pages = {rank: HeartbeatPage(self.file("heartbeat", rank)) for rank in self.processes}
        self._handles: dict[int, psutil.Process] = {}

    def file(self, name: str, rank: int) -> Path:
        return self.path / f"{name}.{rank}"

    def finished(self, rank: int) -> bool:
        heartbeat = self.pages[rank].read()
        return heartbeat is not None and heartbeat.position.finished

    def died(self, rank: int) -> bool:
        """Whether the rank's process ended in the middle of this call."""
        # In this order: a rank that finishes and exits between the two looks has not died.
        return self.processes[rank].state() == "exited" and not self.finished(rank)

    def seems_alive(self, rank: int) -> bool:
        """Several times as quick as `died`, since it goes by the pid alone."""
        with suppress(psutil.Error):
            if rank not in self._handles:
                self._handles[rank] = psutil.Process(self.processes[rank].pid)
            return self._handles[rank].status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
        return False

    def anyone_died(self) -> bool:
        return any(map(self.died, self.processes))

    def was_examined(self, rank: int) -> bool:
        return self.read(f"examined.{rank}") is not None

    def release(self, rank: int) -> None:
        """Say that `rank` is done with the folder. The last one removes it."""
        self.close()
        self.write(f"released.{rank}", b"1")
        if all(self.read(f"released.{r}") or p.state() == "exited" for r, p in self.processes.items()):
            remove_scratch(self.path)

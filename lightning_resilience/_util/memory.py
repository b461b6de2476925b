"""How near this process is to being killed for its host's or its cgroup's memory."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For versions 2 and 1: the folder, the files of the limit and the usage, and the prefix of the totals in memory.stat.
_LAYOUTS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class Memory(NamedTuple):
    """In bytes."""

    #: Without the cache that the kernel can reclaim.
    used: int
    limit: int

    @property
    def free(self) -> int:
        return self.limit - self.used

    @property
    def share(self) -> float:
        return self.used / max(self.limit, 1)


def tightest_memory() -> Memory:
    host = psutil.virtual_memory()
    found = [Memory(host.total - host.available, host.total)]
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if layout := _LAYOUTS.get(controllers):
                own = Path(path.lstrip("/"))
                # A limit may be on any ancestor, and a container sees its own cgroup as the root.
                found += filter(
                    None, (_read(CGROUPS / layout[0] / p, *layout[1:], host.total) for p in (own, *own.parents))
                )
    return min(found, key=lambda memory: memory.free)


def _read(folder: Path, limit_file: str, usage_file: str, prefix: str, host_total: int) -> Memory | None:
    with suppress(OSError, ValueError, KeyError):  # no such cgroup here, or "max"
        if (limit := int((folder / limit_file).read_text())) < host_total:
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            cache = int(stats[f"{prefix}inactive_file"]) + int(stats[f"{prefix}active_file"])
            return Memory(int((folder / usage_file).read_text()) - cache, limit)
    return None

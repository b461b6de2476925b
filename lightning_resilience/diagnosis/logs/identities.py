"""Which global rank a line is about. A local rank or a Slurm task is never passed off as one."""

from collections import defaultdict
from collections.abc import Sequence

from lightning_resilience.diagnosis.logs.reader import Sighting


class Identities:
    """Tells a sighting's rank and host, by what any line has given away."""

    def __init__(self, sightings: Sequence[Sighting]) -> None:
        self._tables = [s for s in sightings if s.name == "torchrun's table"]
        self._by_pid = {(s.source.label, s.fields["pid"]): s for s in self._tables}
        self._by_local: dict[object, set[int]] = defaultdict(set)
        for sighting in sightings:
            local, rank = self.local_rank(sighting), sighting.fields.get("rank", sighting.source.rank)
            if local is not None and rank is not None:
                self._by_local[sighting.source.label, local].add(int(rank))
        self._hosts = {int(s.fields["rank"]): s.fields["host"] for s in self._tables if "host" in s.fields}
        self._has_torchrun = bool(self._by_local) or any(s.name.startswith("torchrun") for s in sightings)
        labelled = [(s.source.label, s.source.rank) for s in sightings if s.source.label and s.source.rank is not None]
        self._tasks_are_ranks = not self._has_torchrun and all(label == str(rank) for label, rank in labelled)
        self._task_hosts = {s.fields["task"]: s.fields["host"] for s in sightings if "task" in s.fields}

    @staticmethod
    def local_rank(sighting: Sighting) -> int | None:
        return int(sighting.fields["local"]) if "local" in sighting.fields else sighting.source.local_rank

    def rank(self, sighting: Sighting) -> int | None:
        fields, source = sighting.fields, sighting.source
        if table := self._by_pid.get((source.label, fields.get("pid", ""))):
            fields = table.fields
        if "rank" in fields or source.rank is not None:
            return int(fields.get("rank", source.rank or 0))
        if (local := self.local_rank(sighting)) is not None:
            candidates = self._by_local.get((source.label, local), set())
            return min(candidates) if len(candidates) == 1 else None
        if "member" in fields and fields.get("group", "0") == "0":
            return int(fields["member"])
        task = fields.get("task", source.label or "")
        is_a_ranks = "task" in fields or (sighting.exception is not None and sighting.role != "report")
        return int(task) if task.isdecimal() and self._tasks_are_ranks and is_a_ranks else None

    def host(self, sighting: Sighting) -> str | None:
        rank, source = self.rank(sighting), sighting.source
        known = self._hosts.get(rank) if rank is not None else None
        return sighting.fields.get("host") or known or source.host or self._task_hosts.get(source.label or "")

    def who(self, sighting: Sighting) -> str:
        rank, local, host = self.rank(sighting), self.local_rank(sighting), self.host(sighting)
        name = f"rank {rank}" if rank is not None else "a process" if local is None else f"local rank {local}"
        return f"{name} ({host})" if host else name

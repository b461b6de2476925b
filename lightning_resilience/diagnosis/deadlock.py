"""Proves that ranks are deadlocked. Being late proves nothing, and neither does waiting in different groups."""

from collections import defaultdict
from collections.abc import Mapping

from lightning_resilience.diagnosis.collectives import Operation, Standing


def deadlocked_ranks(standings: Mapping[int, Standing]) -> list[int]:
    """The standings may be of different moments: counts only grow, so an old one can hide a proof but not fake one."""
    return sorted(_in_conflict(standings) | _in_cycle(standings))


def _in_conflict(standings: Mapping[int, Standing]) -> set[int]:
    """The ranks that began an operation which some rank waits for, and which is not the same on all of them."""
    awaited = {operation[:2] for standing in standings.values() for operation in standing.pending}
    versions: dict[tuple[str, int], dict[Operation, set[int]]] = defaultdict(lambda: defaultdict(set))
    for rank, standing in standings.items():
        for operation in (*standing.recent, *standing.pending):
            if operation[:2] in awaited:
                versions[operation.group, operation.number][operation].add(rank)
    ranks: set[int] = set()
    for found in versions.values():
        first = next(iter(found))
        if any(first.conflicts_with(other) for other in found):
            ranks.update(*found.values())
    return ranks


def _in_cycle(standings: Mapping[int, Standing]) -> set[int]:
    """The largest set of blocked ranks in which every pending operation lacks a rank of the set.

    *Every* one, since a stack does not tell which of several asynchronous operations a rank is blocked on.
    """
    stuck = {rank for rank, standing in standings.items() if standing.blocked and standing.pending}
    while True:
        hopeless: dict[tuple[str, int], bool] = {}
        for standing in map(standings.__getitem__, stuck):
            for group, number, *_ in standing.pending:
                if (group, number) not in hopeless:
                    members = stuck.intersection(standing.members.get(group, stuck))
                    hopeless[group, number] = any(standings[rank].begun.get(group, 0) < number for rank in members)
        remaining = {r for r in stuck if all(hopeless[o.group, o.number] for o in standings[r].pending)}
        if remaining == stuck:
            return stuck
        stuck = remaining

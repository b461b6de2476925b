"""Proves that ranks are deadlocked. Being late proves nothing, and neither does waiting in different groups."""

from collections import defaultdict
from collections.abc import Mapping

from lightning_resilience.diagnosis.collectives import Operation, WaitState


def deadlocked_ranks(wait_states: Mapping[int, WaitState]) -> list[int]:
    """The states may be of different moments: counts only grow, so an old one can hide a proof but not fake one."""
    return sorted(_in_conflict(wait_states) | _in_cycle(wait_states))


def _in_conflict(wait_states: Mapping[int, WaitState]) -> set[int]:
    """The ranks that began an operation which some rank waits for, and which is not the same on all of them."""
    awaited = {operation[:2] for wait_state in wait_states.values() for operation in wait_state.pending}
    versions: dict[tuple[str, int], dict[Operation, set[int]]] = defaultdict(lambda: defaultdict(set))
    for rank, wait_state in wait_states.items():
        for operation in (*wait_state.recent, *wait_state.pending):
            if operation[:2] in awaited:
                versions[operation.group, operation.number][operation].add(rank)
    ranks: set[int] = set()
    for found in versions.values():
        first = next(iter(found))
        if any(first.conflicts_with(other) for other in found):
            ranks.update(*found.values())
    return ranks


def _in_cycle(wait_states: Mapping[int, WaitState]) -> set[int]:
    """The largest set of blocked ranks in which every pending operation lacks a rank of the set.

    *Every* one, since a stack does not tell which of several asynchronous operations a rank is blocked on.
    """
    stuck = {rank for rank, wait_state in wait_states.items() if wait_state.blocked and wait_state.pending}
    while True:
        hopeless: dict[tuple[str, int], bool] = {}
        for wait_state in map(wait_states.__getitem__, stuck):
            for group, number, *_ in wait_state.pending:
                if (group, number) not in hopeless:
                    members = stuck.intersection(wait_state.members.get(group, stuck))
                    hopeless[group, number] = any(wait_states[rank].begun.get(group, 0) < number for rank in members)
        remaining = {r for r in stuck if all(hopeless[o.group, o.number] for o in wait_states[r].pending)}
        if remaining == stuck:
            return stuck
        stuck = remaining

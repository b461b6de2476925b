"""Explains a desync: where the ranks parted ways, which of them strayed, and what to do about it."""

import signal
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lightning_resilience._util.console import name_ranks
from lightning_resilience.diagnosis.collectives import Call, Cause, Site
from lightning_resilience.diagnosis.deadlock import deadlocked_ranks
from lightning_resilience.diagnosis.evidence import Evidence

_MOST_GROUPS = 4
# What happened, and the remedy. The likelier to be the mistake, the later in the table.
_MISTAKES: dict[Cause, tuple[str, str]] = {
    "": ("{ranks} ran a collective", "Make every rank take the same path through the hooks and the loops."),
    "call": ("{ranks} called a collective", "Make every rank call the same collectives, in the same order and size."),
    "layer": (
        "{ranks} ran a layer with a collective",
        "Run that layer on every rank in every step, on an empty or masked input if need be.",
    ),
    "monitor": (
        "{ranks} acted on the monitored value {topic!r}",
        "Log {topic!r} on every rank with sync_dist=True, so that all ranks decide alike.",
    ),
    "metric": (
        "{ranks} computed a metric, which gathers from all ranks,",
        "Call compute() on every rank, or make the metric with sync_on_compute=False.",
    ),
    "all_gather": ("{ranks} called all_gather", "Call all_gather on every rank, and use its result on one."),
    "save": (
        "{ranks} called save_checkpoint",
        "Call trainer.save_checkpoint on every rank; it writes on rank 0 only.",
    ),
    "reading": (
        "{ranks} read the Trainer's metrics, which reduces {topic!r} over all ranks,",
        "Read trainer.callback_metrics on every rank, outside the test of the rank.",
    ),
    "key": (
        "{ranks} reduced the logged key {topic!r}",
        "Log {topic!r} on every rank alike, or pass rank_zero_only=True in place of sync_dist=True.",
    ),
    "no gradients": (
        "{ranks} skipped the gradients' all-reduce, as the loss depends on no parameter,",
        "Return a zero that comes from the model's output, such as loss * 0, in place of a fresh tensor.",
    ),
}


class Desync(NamedTuple):
    """Who fell out of step, and how."""

    #: Empty if nothing tells which side strayed.
    culprits: list[int]
    step: int
    what: str
    line: str | None
    #: Each group of ranks with its collective and its lines.
    details: list[str]
    remedy: str


def find_desync(evidence: Sequence[Evidence]) -> Desync | None:
    """None without proof."""
    involved = _deadlocked(evidence) or _aborted(evidence) or _left_behind(evidence)
    if not involved:
        return None
    sides: dict[Site, list[int]] = defaultdict(list)
    first_of: dict[object, Site] = {}
    for rank, call in zip(involved, _parting_calls(involved), strict=True):
        sides[first_of.setdefault(_place(call), call.site if call else Site(rank.step))].append(rank.rank)
    merits = {site: _suspicion(site, ranks, involved) for site, ranks in sides.items()}
    site = max(merits, key=merits.__getitem__)
    doers, others = sides[site], [rank.rank for rank in involved if rank.rank not in sides[site]]
    deed, remedy = (text.format(ranks=name_ranks(doers), topic=site.topic) for text in _MISTAKES[site.cause])
    if not others:
        return _at_one_site(involved, site)
    if len(doers) != len(others) and not site.guarded and site.cause != "no gradients":
        culprits = min(doers, others, key=len)
    elif site.cause == "layer" and not site.guarded:
        culprits = others
    else:
        culprits = doers if list(merits.values()).count(merits[site]) == 1 or site.cause == "monitor" else []
    what = f"{deed} and {name_ranks(others)} did not"
    return Desync(culprits, site.step, what, next(iter(site.lines), None), _details(involved), remedy)


def _place(call: Call | None) -> object:
    """Equal for calls that belong together. A rank may reduce a key that it has not logged, and so has no line for."""
    return call and (call.site[:3] if call.site.cause == "key" else call.site)


def _at_one_site(involved: Sequence[Evidence], site: Site) -> Desync:
    """The same line, but with other sizes, or with each rank waiting for another."""
    groups = sorted(_waiting_groups(involved).values(), key=len)
    culprits = groups[0] if len(groups) > 1 and len(groups[0]) < len(groups[1]) else []
    line, remedy = next(iter(site.lines), None), _MISTAKES["call"][1]
    return Desync(culprits, site.step, "the ranks' collectives don't match", line, _details(involved), remedy)


def _deadlocked(evidence: Sequence[Evidence]) -> list[Evidence]:
    ranks = set(deadlocked_ranks({rank.rank: rank.wait_state for rank in evidence if rank.wait_state}))
    return [rank for rank in evidence if rank.rank in ranks]


def _aborted(evidence: Sequence[Evidence]) -> list[Evidence]:
    """gloo aborts a process that receives more than it expects. Our log outlives it, and Flight Recorder does not."""
    for dead in evidence:
        if dead.condition == "exited" and dead.exit_status in (-signal.SIGABRT, None) and dead.calls:
            last = dead.calls[-1].operation
            alike = [(r, i) for r in evidence for i, call in enumerate(r.calls) if call.operation[:2] == last[:2]]
            if any(last.conflicts_with(rank.calls[index].operation) for rank, index in alike):
                return [replace(rank, calls=rank.calls[: index + 1]) for rank, index in alike]
    return []


def _has_left(rank: Evidence) -> bool:
    return rank.condition == "finished" or rank.waits_in == "teardown"


def _left_behind(evidence: Sequence[Evidence]) -> list[Evidence]:
    """Ranks are in a collective that others have ended the Trainer call without."""
    gone = [rank for rank in evidence if _has_left(rank) and rank.calls]
    waiting = [rank for rank in evidence if rank.waits_in and rank.calls and not _has_left(rank)]
    if not (gone and waiting) or len(gone) + len(waiting) < len(evidence):
        return []
    group, number, *_ = waiting[0].calls[-1].operation
    counts = [call.operation.number for call in gone[0].calls if call.operation.group == group]
    return list(evidence) if counts and counts[-1] < number else []


def _parting_calls(ranks: Sequence[Evidence]) -> list[Call | None]:
    """An extra barrier pairs up with another one, and the job sticks only later. So go back to the last agreement."""
    last = [rank.calls[-1] if rank.calls else None for rank in ranks]
    waiting = [rank.calls[-1].operation for rank in ranks if rank.calls and not _has_left(rank)]
    if len({operation.group for operation in waiting}) != 1:
        return last
    numbered = [{c.operation.number: c for c in rank.calls if c.operation.group == waiting[0].group} for rank in ranks]
    number = min(operation.number for operation in waiting)

    def differ_at(number: int) -> bool:
        found = [calls.get(number) for calls in numbered]
        if all(_has_left(rank) or call for rank, call in zip(ranks, found, strict=True)):
            return len(set(map(_place, found))) > 1
        return False

    if not differ_at(number) and any(operation.number > number for operation in waiting):
        return [calls.get(number + 1) for calls in numbered]  # some are in a collective that native code began
    while differ_at(number - 1):
        number -= 1
    return [calls.get(number) for calls in numbered]


def _suspicion(site: Site, ranks: Sequence[int], involved: Sequence[Evidence]) -> tuple[float, ...]:
    own = set(ranks)
    other = next((rank for rank in involved if rank.rank not in own), None)
    if other is None or not site.cause:
        familiar = True
    elif site.cause == "key":
        familiar = site.topic in other.logged_keys
    else:
        familiar = any(call.site[1:4] == site[1:4] for call in other.calls)
    order = 0.5 if site.cause == "key" and familiar else list(_MISTAKES).index(site.cause)  # routine, if all log it
    return site.cause == "no gradients", site.guarded, not familiar, order


def _waiting_groups(involved: Sequence[Evidence]) -> dict[tuple[str, tuple[str, ...]], list[int]]:
    groups = defaultdict(list)
    for rank in involved:
        call = rank.calls[-1] if rank.calls else None
        pending = rank.wait_state.pending if rank.wait_state else ()
        operation = pending[0] if pending else call and call.operation
        if _has_left(rank):
            state, call = "left the Trainer call", None
        else:
            verb = "aborted in" if rank.condition == "exited" else "in"
            state = f"{verb} {operation or rank.waits_in or rank.phase}"
        groups[state, call.site.lines if call else ()].append(rank.rank)
    return groups


def _details(involved: Sequence[Evidence]) -> list[str]:
    groups = sorted(_waiting_groups(involved).items(), key=lambda group: len(group[1]))
    shown = groups if len(groups) <= _MOST_GROUPS else [*groups[: _MOST_GROUPS - 1], groups[-1]]
    return [
        f"{name_ranks(ranks)}: {state}" + (f", at {', from '.join(lines)}" if lines else "")
        for (state, lines), ranks in shown
    ]

"""Agrees on where an epoch ends, so that no rank waits for a step that another never takes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, get_args

import torch
import torch.distributed as dist

from lightning_resilience._util.console import name_ranks, say

UnevenPolicy = Literal["stop", "join", "raise"]

_MOST_COUNTS_SHOWN = 8
_UNKNOWN = -1


class UnevenBatchesError(RuntimeError):
    """The policy can't serve ranks with these numbers of batches."""

    restart_may_help = False


def check_policy(policy: object) -> None:
    if policy not in get_args(UnevenPolicy):
        raise ValueError(f"uneven_batches must be 'stop', 'join' or 'raise', not {policy!r}.")


def describe_counts(counts: Sequence[object]) -> str:
    groups = defaultdict(list)
    for rank, count in enumerate(counts):
        groups[count].append(rank)
    shown = [f"{name_ranks(ranks)}: {count}" for count, ranks in list(groups.items())[:_MOST_COUNTS_SHOWN]]
    return "; ".join(shown + ["..."] * (len(groups) > len(shown)))


class EpochEnd:
    """Each method is a collective."""

    def __init__(self, policy: UnevenPolicy, device: torch.device) -> None:
        self._policy, self._device = policy, device
        self._last_report: str | None = None

    def gather_lengths(self, length: int | None) -> list[int] | None:
        """Each rank's number of batches, or None if any rank does not know its own."""
        lengths = self._gather(_UNKNOWN if length is None else length)
        if _UNKNOWN in lengths:
            return None
        if left_out := sum(lengths) - min(lengths) * len(lengths):
            self._report(describe_counts(lengths), f"{left_out} of {sum(lengths)} batches are left out")
        return lengths

    def agree_on_rest(self, done: int, remaining: int) -> int:
        """After `done` batches this rank has 0, 1, or at least 2 more. Return the least that any rank has."""
        least, most = self._extremes(remaining)
        if least != most:
            self._report_rests(done, self._gather(remaining))
        return least

    def gather_rests(self, done: int, remaining: int, *, report: bool) -> list[int]:
        """As `agree_on_rest`, but return each rank's."""
        rests = self._gather(remaining)
        if report and min(rests) != max(rests):
            self._report_rests(done, rests)
        return rests

    def _report_rests(self, done: int, rests: Sequence[int]) -> None:
        counts = [done + rest if rest < 2 else f"{done + rest} or more" for rest in rests]
        self._report(describe_counts(counts), "the rest of the longer ranks' data is left out")

    def _extremes(self, value: int) -> tuple[int, int]:
        extremes = torch.tensor([value, -value], device=self._device)
        dist.all_reduce(extremes, dist.ReduceOp.MIN)
        least, negative_most = extremes.tolist()
        return least, -negative_most

    def _gather(self, value: int) -> list[int]:
        values = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=self._device)
        values[dist.get_rank()] = value
        dist.all_reduce(values)
        return values.tolist()

    def _report(self, counts: str, cost: str) -> None:
        problem = f"ranks have different numbers of training batches ({counts})"
        if self._policy == "raise":
            raise UnevenBatchesError(f"The {problem}. Even out the shards, or use uneven_batches='stop'.")
        if dist.get_rank() == 0 and counts != self._last_report:  # not again for each epoch that is the same
            joined = "Ranks that have run out add no gradient until the longest ends"
            stopped = f"The epoch ends with the shortest, so {cost}"
            say(f"the {problem}. {joined if self._policy == 'join' else stopped}.")
        self._last_report = counts

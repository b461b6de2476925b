"""Works out each phase's deadline from the user's timeouts and the steps seen so far."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from lightning_resilience.watch.timeouts import Timeouts, given_seconds

STOCK_TIMEOUT = 30 * 60.0
LONGER_DEFAULTS = {"setup": 3600.0, "first_step": 3600.0, "rank_zero": 6 * 3600.0}
STEPS = ("train_step", "eval_step")
ENOUGH_STEPS = 10
LEARNED_FACTOR, SHORTEST_LEARNED = 10, 120.0
RISK_FACTOR, SHORTEST_RISK = 5, 5.0
BACKOFF_FACTOR = 4
SHORTEST_BACKSTOP = 24 * 3600.0


class Deadline(NamedTuple):
    """In seconds from the start of a phase."""

    #: After this long the attempt ends.
    limit: float
    #: After each of these the job saves, warns and carries on.
    risk: float = math.inf
    warning: float = math.inf
    #: The `Timeouts` field whose default this is; empty when the user chose the limit.
    default_timeout: str = ""


class Deadlines:
    """The deadlines of one Trainer call.

    Args:
        fired: How often each default has fired in this run.
        restartable: Whether anything would restart the job.
        group_timeout: The strategy's own `timeout`. A user who raised it expects waits of that length.
    """

    def __init__(
        self, timeouts: Timeouts, *, fired: Mapping[str, int], restartable: bool, group_timeout: float = 0.0
    ) -> None:
        self._given = given_seconds(timeouts)
        self._fired = fired
        self._restartable = restartable
        self._group_timeout = group_timeout
        self._seen: Counter[str] = Counter()
        self._slowest: dict[str, float] = {}

    def observe(self, name: str, seconds: float) -> None:
        self._seen[name] += 1
        self._slowest[name] = max(seconds, self._slowest.get(name, 0.0))

    def of(self, name: str) -> Deadline:
        slowest = self._slowest[name] if self._seen[name] >= ENOUGH_STEPS else None
        if name in self._given:
            limit = self._given[name]
            return Deadline(limit, _risk(slowest, limit))
        backoff = BACKOFF_FACTOR ** self._fired.get(name, 0)
        fixed = self._fixed_default(name) * backoff
        if slowest is None:
            return Deadline(fixed, default_timeout=name)
        learned = max(LEARNED_FACTOR * slowest, SHORTEST_LEARNED) * backoff
        if self._restartable or learned >= fixed:
            return Deadline(learned, _risk(slowest, learned), default_timeout=name)
        return Deadline(fixed, _risk(slowest, learned), warning=learned, default_timeout=name)

    @property
    def backstop(self) -> float:
        """The timeout for process groups and the store: they must never fire before a deadline does."""
        names = {*LONGER_DEFAULTS, *self._given, *self._fired}
        return max(SHORTEST_BACKSTOP, *(2 * self.of(name).limit for name in names))

    def _fixed_default(self, name: str) -> float:
        default = max(LONGER_DEFAULTS.get(name, STOCK_TIMEOUT), self._group_timeout)
        if name == "first_step":
            return max(default, *(self._given.get(step, 0.0) for step in STEPS))
        return default


def _risk(slowest: float | None, limit: float) -> float:
    return math.inf if slowest is None else min(max(RISK_FACTOR * slowest, SHORTEST_RISK), limit / 2)

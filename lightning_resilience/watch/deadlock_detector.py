"""Looks for proof of a deadlock long before any deadline."""

import json
import secrets
from collections.abc import Callable

from lightning_resilience.comm.control_store import ControlStore
from lightning_resilience.comm.uplink import NEWS_KEY
from lightning_resilience.diagnosis.collectives import WaitState
from lightning_resilience.diagnosis.deadlock import deadlocked_ranks

# Reading Flight Recorder takes up to 0.2 s, so a rank whose waits are always long tells of them later.
_SHORTEST_WAIT, _LONGEST_WAIT = 1.0, 6.0
_TIME_BETWEEN_LOOKS = 0.5


def publish_wait_state(control: ControlStore, wait_state: WaitState) -> None:
    control.report("wait-state", json.dumps(wait_state).encode())
    control.node.write(NEWS_KEY, secrets.token_hex(8).encode())


class DeadlockDetector:
    """A rank that has waited a while publishes its wait state, and rank 0 compares them. Runs in the watchdog."""

    def __init__(self, control: ControlStore, read_wait_state: Callable[[], WaitState]) -> None:
        self._control, self._read_wait_state = control, read_wait_state
        self._patience = _SHORTEST_WAIT
        self._wait: object = None
        self._waited = self._since_look = 0.0
        self._published: WaitState | None = None
        self._news: bytes | None = None

    def watch(self, wait: object, seconds: float) -> None:
        """`wait` stays the same for as long as the rank is in one wait, and is None outside of any."""
        self._since_look += seconds
        if wait is None or wait != self._wait:
            if self._published:
                self._patience = min(max(self._patience, 1.5 * self._waited), _LONGEST_WAIT)
            self._wait, self._waited, self._published = wait, 0.0, None
            return
        before, self._waited = self._waited, self._waited + seconds
        if self._waited < self._patience:
            return
        # Again at doubling times: an operation may end, or the backward pass get stuck, within one wait.
        if self._published is None or int(before).bit_length() < int(self._waited).bit_length():
            wait_state = self._read_wait_state()
            if wait_state != self._published:
                self._published = wait_state
                publish_wait_state(self._control, wait_state)

    def finds_deadlock(self, news: bytes | None) -> bool:
        """`news` is the value under `NEWS_KEY`."""
        if news == self._news or self._since_look < max(_TIME_BETWEEN_LOOKS, 2 * self._control.interval):
            return False
        self._news, self._since_look = news, 0.0
        found = self._control.reports("wait-state")
        decoded = {text: WaitState.decode(json.loads(text)) for text in set(found.values())}
        return bool(deadlocked_ranks({rank: decoded[text] for rank, text in found.items()}))

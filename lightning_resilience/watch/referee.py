"""Looks for proof of a deadlock long before any deadline."""

import json
import secrets
from collections.abc import Callable

from lightning_resilience.diagnosis.collectives import Standing
from lightning_resilience.diagnosis.deadlock import deadlocked_ranks
from lightning_resilience.watch.board import Board

NEWS_KEY = "standings"
# Reading Flight Recorder takes up to 0.2 s, so a rank whose waits are always long tells of them later.
_SHORTEST_WAIT, _LONGEST_WAIT = 1.0, 6.0
_TIME_BETWEEN_LOOKS = 0.5


def publish_standing(board: Board, standing: Standing) -> None:
    board.put(f"standing.{board.rank}", json.dumps(standing).encode())
    board.put(NEWS_KEY, secrets.token_hex(8).encode())


class Referee:
    """A rank that has waited a while publishes its standing, and rank 0 compares them. Runs in the watchdog."""

    def __init__(self, board: Board, read_standing: Callable[[], Standing]) -> None:
        self._board, self._read_standing = board, read_standing
        self._patience = _SHORTEST_WAIT
        self._wait: object = None
        self._waited = self._since_look = 0.0
        self._published: Standing | None = None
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
            standing = self._read_standing()
            if standing != self._published:
                self._published = standing
                publish_standing(self._board, standing)

    def finds_deadlock(self, news: bytes | None) -> bool:
        """`news` is the value under `NEWS_KEY`."""
        if news == self._news or self._since_look < _TIME_BETWEEN_LOOKS:
            return False
        self._news, self._since_look = news, 0.0
        found = self._board.collect("standing", range(self._board.world_size))
        return bool(deadlocked_ranks({rank: Standing.decode(json.loads(data)) for rank, data in found.items()}))

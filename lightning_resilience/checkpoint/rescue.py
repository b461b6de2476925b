"""Saves a checkpoint while the job is stuck or broken, with no collective."""

import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from lightning_resilience.checkpoint.bookmarks import Overtaken
from lightning_resilience.checkpoint.checkpoint_files import CheckpointFiles
from lightning_resilience.checkpoint.plan import Offer, Plan, Saver, choose
from lightning_resilience.watch.board import Board, polls


class Outcome(NamedTuple):
    #: The rank that wrote the checkpoint; None if there was nothing new to write, or no rank could.
    saver: int | None = None
    problem: str | None = None
    #: The step of the run's newest checkpoint.
    step: int | None = None
    #: Whether the next update began before the weights were read, so that a later step may be there to save.
    overtaken: bool = False

    def describe(self, steps_finished: int) -> str:
        lost = max(steps_finished - (self.step or 0), 0)
        cost = {0: "no step is lost", 1: "1 step is lost"}.get(lost, f"{lost} steps are lost")
        if self.saver is not None:
            return f"rank {self.saver} saved step {self.step}, so {cost}."
        earlier = "the run has no checkpoint" if self.step is None else f"the newest checkpoint is of step {self.step}"
        if self.problem:
            return f"saving failed ({self.problem}); {earlier}, so {cost}."
        if lost:
            return f"no live rank holds a whole later state; {earlier}, so {cost}."
        return "there is nothing to save yet." if self.step is None else f"step {self.step} is saved, so {cost}."


class Rescue:
    def __init__(self, board: Board, files: CheckpointFiles, time_limit: float) -> None:
        self._board, self._files, self._time_limit = board, files, time_limit
        #: How long a rank may take to make its offer, for which it may have to copy its shards.
        self.time_to_offer = 2.0
        #: None until training begins.
        self.saver: Saver | None = None

    def save(
        self,
        occasion: str,
        ranks: Sequence[int],
        *,
        patience: float,
        oldest_left: int | None = None,
        exact_only: bool = False,
    ) -> Outcome:
        """Every rank in `ranks` calls this within `patience` seconds, and all get the same outcome."""
        board = self._board
        board.put(
            f"offer-{occasion}.{board.rank}", json.dumps(self.saver.offer() if self.saver else Offer(-1, [])).encode()
        )
        decided = json.loads(
            board.agree(f"plan-{occasion}", lambda: self._plan(occasion, ranks, patience, oldest_left), patience + 3)
        )
        outcome = Outcome()
        if decided:
            plan = Plan(*decided)
            lone_host = all(saver in board.node.processes for saver in plan.savers)
            if board.store and not lone_host and board.claim_on_node(f"sender-{occasion}"):
                threading.Thread(target=self._send, args=(plan.serial,), name="resilience-save", daemon=True).start()
            for saver in plan.savers:
                outcome = self._await_saver(occasion, plan, saver, exact_only) or outcome
                if outcome.saver is not None or outcome.problem == self._too_slow:
                    break
        return outcome if outcome.saver is not None else outcome._replace(step=self._files.newest_step())

    @property
    def _too_slow(self) -> str:
        return f"it took longer than the checkpoint timeout of {self._time_limit:g} s"

    def _plan(self, occasion: str, ranks: Sequence[int], patience: float, oldest_left: int | None) -> bytes:
        found: dict[int, bytes] = {}
        for _ in polls(patience):
            expected = [rank for rank in ranks if rank not in found and self._board.can_hear(rank)]
            found |= self._board.collect(f"offer-{occasion}", [r for r in {*ranks, self._board.rank} if r not in found])
            if all(rank in found for rank in expected):
                break
        plan = choose(
            {rank: Offer(*json.loads(data)) for rank, data in found.items()},
            oldest_left,
            self.saver.parts if self.saver else 1,
        )
        newest = self._files.newest()
        return json.dumps(None if plan and newest and newest.serial >= plan.serial else plan).encode()

    def _await_saver(self, occasion: str, plan: Plan, saver: int, exact_only: bool) -> Outcome | None:
        board, key = self._board, f"outcome-{occasion}.{saver}"

        def write() -> None:
            try:
                outcome = self._write(plan, exact_only)
            except Exception as error:
                outcome = Outcome(problem=f"{type(error).__name__} on rank {saver}: {error}".partition("\n")[0])
            board.put(key, json.dumps(outcome).encode())

        if saver == board.rank:  # on a thread, since a write to a dead file server never returns
            threading.Thread(target=write, name="resilience-save", daemon=True).start()
        for _ in polls(self._time_limit):
            saver_is_there = board.can_hear(saver)
            if answer := board.get(key):
                return Outcome(*json.loads(answer))
            if not saver_is_there:
                return None
        return Outcome(problem=self._too_slow)

    def _write(self, plan: Plan, exact_only: bool) -> Outcome:
        assert self.saver is not None
        try:
            written = self.saver.write(plan.serial, wait=False, exact_only=exact_only)
        except Overtaken:
            return Outcome(overtaken=True)
        return Outcome(self._board.rank, step=plan.step) if written else Outcome()

    def _send(self, serial: int) -> None:
        with suppress(OSError):
            if self.saver:
                self.saver.send(serial, wait=False)

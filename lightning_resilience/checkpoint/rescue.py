"""Saves a checkpoint while the job is stuck or broken, with no collective."""

import json
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lightning_resilience import plain
from lightning_resilience.checkpoint.bookmarks import Bookmarks, Holding
from lightning_resilience.checkpoint.plan import Offer, Plan, choose
from lightning_resilience.checkpoint.run_folder import RunFolder
from lightning_resilience.checkpoint.saved_state import SavedState
from lightning_resilience.checkpoint.slots import Slot, Slots
from lightning_resilience.console import name_ranks
from lightning_resilience.watch.board import Board, polls

_TIME_FOR_STATES = 5.0
# The parts of the local state that a provisional record must get right.
_COMPARED_PARTS = ("random numbers", "buffers", "metrics", "logged values")

#: Builds the Lightning checkpoint of a holding, and lists what in it may be inexact.
Assemble = Callable[[Holding], tuple[dict[str, Any], list[str]]]


class Outcome(NamedTuple):
    #: The rank that wrote the checkpoint; None if there was nothing new to write, or no rank could.
    saver: int | None = None
    problem: str | None = None
    #: The step of the run's newest checkpoint.
    step: int | None = None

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
    def __init__(
        self, board: Board, bookmarks: Bookmarks, slots: Slots, folder: RunFolder, assemble: Assemble, time_limit: float
    ) -> None:
        self._board, self._bookmarks, self._slots, self._folder = board, bookmarks, slots, folder
        self._assemble = assemble
        self._time_limit = time_limit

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
        holdings = [(held.bookmark.serial, held.bookmark.step) for held in self._bookmarks.holdings()]
        board.put(f"offer-{occasion}.{board.rank}", json.dumps(Offer(self._bookmarks.reached, holdings)).encode())
        decided = json.loads(
            board.agree(f"plan-{occasion}", lambda: self._plan(occasion, ranks, patience, oldest_left), patience + 3)
        )
        outcome = Outcome()
        if decided:
            plan = Plan(*decided)
            self._send_states(occasion, plan.serial)
            for saver in plan.savers:
                outcome = self._await_saver(occasion, plan, saver, exact_only) or outcome
                if outcome.saver is not None or outcome.problem == self._too_slow:
                    break
        return outcome if outcome.saver is not None else outcome._replace(step=self._folder.newest_step())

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
        plan = choose({rank: Offer(*json.loads(data)) for rank, data in found.items()}, oldest_left)
        newest = self._folder.newest()
        return json.dumps(None if plan and newest and newest.serial >= plan.serial else plan).encode()

    def _send_states(self, occasion: str, serial: int) -> None:
        """One rank of each host passes on the local states of all its ranks, dead ones included."""
        board = self._board
        if board.store and board.claim_on_node(f"sender-{occasion}"):
            for rank in board.node.processes:
                slot = self._slots.read(rank, serial) or Slot(serial, False, b"")
                board.store.put(board.store_key(f"state.{rank}"), slot.encode())

    def _gather_states(self, serial: int) -> dict[int, Slot]:
        board = self._board
        slots = {rank: self._slots.read(rank, serial) for rank in board.node.processes}
        for _ in polls(_TIME_FOR_STATES):
            remote = [rank for rank in range(board.world_size) if rank not in slots]
            if not remote or board.store is None or board.store.lost:
                break
            found = board.store.get([board.store_key(f"state.{rank}") for rank in remote]) or []
            for rank, data in zip(remote, found, strict=False):
                if (slot := Slot.decode(data)) and slot.serial == serial:
                    slots[rank] = slot
        return {rank: slot for rank, slot in slots.items() if slot and slot.state}

    def _await_saver(self, occasion: str, plan: Plan, saver: int, exact_only: bool) -> Outcome | None:
        board, key = self._board, f"outcome-{occasion}.{saver}"

        def write() -> None:
            try:
                outcome = self._write(plan, exact_only)
            except Exception as error:
                outcome = Outcome(problem=f"{type(error).__name__} on rank {saver}: {_root_cause(error)}")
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
        slots = self._gather_states(plan.serial)
        with self._bookmarks.reading(plan.serial) as holding:
            if holding is None:
                return Outcome()  # training has moved on
            bookmark = holding.bookmark
            slots[self._board.rank] = Slot(plan.serial, False, bookmark.local)
            gaps = self._gaps(slots)
            if gaps and exact_only:
                return Outcome()
            checkpoint, differences = self._assemble(holding)
            states = {rank: slot.state for rank, slot in sorted(slots.items())}
            saved = SavedState(
                bookmark.moment, self._board.world_size, bookmark.shared["loop"], states, differences + gaps
            )
            saved.add_to(checkpoint)
            self._folder.add_checkpoint(plan.step, plan.serial, lambda file: torch.save(checkpoint, file))
        return Outcome(self._board.rank, step=plan.step)

    def _gaps(self, slots: dict[int, Slot]) -> list[str]:
        gaps = []
        if missing := [rank for rank in range(self._board.world_size) if rank not in slots]:
            gaps.append(f"the random numbers, buffers and metrics of {name_ranks(missing)} were not recorded")
        provisional = [rank for rank, slot in slots.items() if slot.provisional]
        if provisional and (parts := self._changed_late(slots[self._board.rank])):
            gaps.append(f"the {' and '.join(parts)} of {name_ranks(provisional)} lack the end of the last step")
        return gaps

    def _changed_late(self, own: Slot) -> list[str]:
        """What the end of the step changed on this rank, it would have changed on the one that died there."""
        early = self._slots.read(self._board.rank, own.serial, ("provisional",))
        if early is None:
            return list(_COMPARED_PARTS)
        before, after = plain.loads(early.state), plain.loads(own.state)
        return [part for part in _COMPARED_PARTS if before[part] != after[part]]


def _root_cause(error: BaseException) -> str:
    """`torch.save` reports a failed write as a RuntimeError about file positions, raised while handling the OSError."""
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return str(cause).partition("\n")[0]

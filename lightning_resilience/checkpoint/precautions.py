"""Saves a healthy job: now and then, before a risky phase, before its time is up, and when memory runs short."""

import math
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Protocol

from lightning_resilience.checkpoint.bookmarks import Bookmark, Bookmarks, Overtaken, serial_of
from lightning_resilience.checkpoint.plan import Saver
from lightning_resilience.checkpoint.rescue import start_sending
from lightning_resilience.checkpoint.run_folder import RunFolder
from lightning_resilience.checkpoint.schedule import Schedule
from lightning_resilience.console import say
from lightning_resilience.watch.memory import tightest_memory
from lightning_resilience.watch.watchdog import TICK, Watchdog

_MEMORY_LEVELS = (0.9, 0.97)
_TIME_BETWEEN_LOOKS = 1.0


class Keeper(Protocol):
    """Holds a bookmark's state while training goes on."""

    def keep_own_state(self, bookmark: Bookmark) -> None: ...
    def keep_copy(self, bookmark: Bookmark) -> bool: ...
    def saving(self) -> AbstractContextManager[None]: ...


class Precautions:
    """Rank 0 decides and writes. It names a bookmark ahead, so that the others keep their states without a collective.

    All but the `_in_background` work belongs to the training thread.
    """

    def __init__(
        self,
        watchdog: Watchdog,
        bookmarks: Bookmarks,
        saver: Saver,
        folder: RunFolder,
        keeper: Keeper,
        schedule: Schedule,
        every_n_steps: int | None,
    ) -> None:
        self._board, self._bookmarks, self._saver, self._folder = watchdog.board, bookmarks, saver, folder
        self._keeper, self._schedule, self._every_n_steps = keeper, schedule, every_n_steps
        self._heard = watchdog.heard
        self._step: int | None = None
        self._served = self._saved = self._announced = -1
        self._clock = self._looked = time.monotonic()
        self._step_seconds, self._lead_seconds = 0.0, 3 * TICK
        self._memory_level, self._memory_news = 0, b""
        self._problem, self._writes_next = "", False
        self._thread: threading.Thread | None = None
        self._written = threading.Event()
        self._written.set()
        if self._board.store:
            watchdog.listen("save-at")
            if self._board.rank == 0:
                watchdog.listen("memory-short")
            elif self._board.rank == min(self._board.node.processes):
                watchdog.listen("states-wanted", self._send_states)
        if self._board.rank == 0 and self._folder.checkpoints.newest():
            self._in_background(self._folder.secure)  # the last attempt left that to this one, to restart sooner

    def after_step(self, step: int, batches_done: int) -> None:
        now, earlier = time.monotonic(), self._step
        self._step_seconds, self._clock, self._step = now - self._clock, now, step
        self._look_at_memory(now)
        by_count = self._every_n_steps and step % self._every_n_steps == 0 and step != earlier
        if self._board.rank == 0 and self._announced <= self._served and not by_count:
            self._writes_next = self._wants_to_save(now)
            if self._writes_next or self._schedule.wants_snapshot(now):
                self._announce(batches_done)
        target = self._announced if self._board.rank == 0 else int(self._message("save-at") or -1)
        if not (by_count or self._served < target <= serial_of(batches_done, "after_batch")):
            return
        self._bookmarks.await_pending()
        if self._bookmarks.live and (bookmark := self._bookmarks.last):
            self._served = bookmark.serial
            self._keeper.keep_own_state(bookmark)
            self._schedule.note_snapshot(now, time.monotonic() - now)
            if self._board.rank == 0 and (by_count or self._writes_next):
                self._save(bookmark)

    def before_risk(self) -> None:
        """Before an evaluation or work on rank 0, which the other ranks may not know of."""
        self._bookmarks.await_pending()
        held = max(self._bookmarks.holdings(), key=lambda holding: holding.bookmark.serial, default=None)
        if held is None or held.host_is_ahead or held.bookmark.serial <= self._saved:
            return
        if held.copy is None:
            self._keeper.keep_own_state(held.bookmark)
        if self._board.rank == 0 and not self._is_busy and self._schedule.is_worth_saving(time.monotonic()):
            self._save(held.bookmark)

    def finish(self, *, with_upload: bool) -> None:
        self._written.wait()
        if self._thread and with_upload:
            self._thread.join()

    @property
    def _is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _message(self, key: str) -> bytes | None:
        return self._board.node.read(key) or self._heard.get(key)

    def _look_at_memory(self, now: float) -> None:
        board = self._board
        if now - self._looked < _TIME_BETWEEN_LOOKS or board.rank != min(board.node.processes):
            return
        self._looked, memory = now, tightest_memory()
        if tenancy := self._folder.tenancy:
            tenancy.step = self._step or 0
        level = sum(memory.share >= share for share in _MEMORY_LEVELS)
        if level > self._memory_level:
            say(f"saving, as rank {board.rank}'s host has used {memory.share:.0%} of {memory.limit / 2**30:.1f} GiB.")
            board.put("memory-short", secrets.token_hex(8).encode())
        if level > self._memory_level or memory.share < _MEMORY_LEVELS[0] - 0.1:  # not again for each wobble
            self._memory_level = level

    def _wants_to_save(self, now: float) -> bool:
        if self._is_busy:
            return False
        before, self._memory_news = self._memory_news, self._message("memory-short") or b""
        return self._memory_news != before or self._schedule.is_due(now, self._step_seconds)

    def _announce(self, batches_done: int) -> None:
        """This host's ranks read it before their next bookmark, which takes this rank's next all-reduce."""
        lead = math.ceil(self._lead_seconds / max(self._step_seconds, 1e-3)) if self._board.store else 1
        self._announced = serial_of(batches_done + lead * (self._board.world_size > 1), "after_batch")
        self._board.put("save-at", str(self._announced).encode())

    def _save(self, bookmark: Bookmark) -> None:
        with self._keeper.saving():
            self.finish(with_upload=True)  # only the user's cadence gets here while a save is under way
            began = self._schedule.last_save = time.monotonic()
            self._saved = bookmark.serial
            if self._keeper.keep_copy(bookmark):
                pinned = ExitStack()  # at once, or the next copy might take this one's place before the thread runs
                self._written.clear()
                pinned.callback(self._written.set)
                pinned.enter_context(self._bookmarks.reading(self._bookmarks.copied))
                self._in_background(partial(self._write_and_secure, bookmark, began, time.monotonic() - began, pinned))
            elif self._write(bookmark, began, None):  # from the live weights, with no copy
                self._in_background(partial(self._secure, began))

    def _write_and_secure(self, bookmark: Bookmark, began: float, paused: float, pinned: ExitStack) -> None:
        with pinned:
            written = self._write(bookmark, began, paused)
        if written:
            self._secure(began)

    def _write(self, bookmark: Bookmark, began: float, paused: float | None) -> bool:
        cpu = time.thread_time()
        try:
            if self._board.store:
                self._board.put("states-wanted", str(bookmark.serial).encode())
            if not self._saver.write(bookmark.serial, wait=True, exact_only=True):
                self._lead_seconds = min(2 * self._lead_seconds, 10.0)
                return False
        except Overtaken:
            return False
        except Exception as error:
            if self._problem != (problem := type(error).__name__):
                say(f"saving step {bookmark.step} as a precaution failed ({problem}: {error}). Training goes on.")
            self._problem = problem
            return False
        self._problem = ""
        # The writing thread competes with training for the CPU and the GIL, so its time counts in full.
        self._schedule.cost = self._schedule.snapshot_cost + (
            time.monotonic() - began if paused is None else paused + time.thread_time() - cpu
        )
        return True

    def _secure(self, began: float) -> None:
        self._folder.secure()
        self._schedule.duration = time.monotonic() - began

    def _send_states(self, serial: bytes) -> None:
        start_sending(self._board, self._saver, int(serial), wait=True)

    def _in_background(self, work: Callable[[], object]) -> None:
        self._thread = threading.Thread(target=work, name="resilience-save", daemon=True)
        self._thread.start()

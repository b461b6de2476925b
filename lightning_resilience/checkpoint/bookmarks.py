"""Tracks which finished step this rank could save right now."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from lightning_resilience.checkpoint.device_queue import DeviceQueue, Event

#: `before_batch` follows a validation or an epoch's end; `finished` follows the last one.
Moment = Literal["after_batch", "before_batch", "finished"]
_MOMENTS: tuple[Moment, ...] = ("after_batch", "before_batch", "finished")


def serial_of(batches_done: int, moment: Moment) -> int:
    """Orders the bookmarks of a run, and is the same on all ranks and in all attempts."""
    return batches_done * len(_MOMENTS) + _MOMENTS.index(moment)


class Bookmark(NamedTuple):
    serial: int
    step: int
    moment: Moment
    #: Copies of the small state that all ranks have in common.
    shared: dict[str, Any]
    #: This rank's own state, as plain data.
    local: bytes


class Overtaken(Exception):
    """Training has moved on from the bookmark that was to be saved."""


class Holding(NamedTuple):
    bookmark: Bookmark
    #: The whole checkpoint, or None if the live weights are the bookmark's.
    copy: dict[str, Any] | None = None
    #: For weights whose next update is queued on the device: fires just before it runs.
    next_update: Event | None = None

    def check_intact(self) -> None:
        """After reading the weights. No lock on the host can hold back an update that is queued."""
        if self.next_update is not None and self.next_update.query():
            raise Overtaken


class Bookmarks:
    """The lock between the training thread, which changes the weights, and a thread that saves them."""

    def __init__(self, queue: DeviceQueue | None = None) -> None:
        self._queue = queue or DeviceQueue()
        self._next_update: Event | None = None
        #: With CPU offload the host changes the weights at once, whatever the device has yet to do.
        self.updates_on_host = False
        self.last: Bookmark | None = None
        self._changed = threading.Condition()
        self._live = False
        self._copy: Holding | None = None
        self._begun = -1
        self._limit: int | None = None
        self._readers = self._copy_readers = 0

    @property
    def live(self) -> bool:
        """Whether the weights are still those of the last bookmark."""
        return self._live

    @property
    def reached(self) -> int:
        return self.last.serial if self.last else -1

    def leave(self, towards: int | None = None) -> None:
        """The training thread is about to change the weights. Waits while they are being saved, or must stay."""
        with self._changed:
            while self._readers or (self._limit is not None and self.reached >= self._limit):
                self._changed.wait()
            is_queued = self._live and towards is not None and not self.updates_on_host
            self._next_update = self._queue.mark() if is_queued else None
            self._live = False
            self._begun = self._begun if towards is None else towards

    def arrive(self, bookmark: Bookmark) -> None:
        with self._changed:
            self.last, self._live, self._begun = bookmark, True, bookmark.serial
            self._next_update = None

    @property
    def copied(self) -> int:
        return self._copy.bookmark.serial if self._copy else -1

    def keep(self, copy: Holding | None) -> None:
        self._copy = copy

    def give_up_copy(self) -> dict[str, Any] | None:
        """Return the copy's contents, to be overwritten. None while it is being saved: there are never two."""
        with self._changed:
            if self._copy_readers:
                return None
            held, self._copy = self._copy, None
            return (held and held.copy) or {}

    def hold(self, limit: int = -1) -> int:
        """Let training go as far as the bookmark that it has begun, or `limit`, and return which that is."""
        with self._changed:
            self._limit = max(limit, self._begun)
            self._changed.notify_all()
            return self._limit

    def release(self) -> None:
        with self._changed:
            self._limit = None
            self._changed.notify_all()

    def holdings(self) -> list[Holding]:
        with self._changed:
            held = [self._copy] if self._copy else []
            if self.last is None or self._queue.is_broken():
                return held
            if self._live or (self._next_update is not None and not self._next_update.query()):
                held.append(Holding(self.last, None, self._next_update))
            return held

    @contextmanager
    def reading(self, serial: int) -> Iterator[Holding | None]:
        """Keep the state of that bookmark unchanged, if this rank still has it."""
        with self._changed:
            holding = next((held for held in self.holdings() if held.bookmark.serial == serial), None)
            blocks_training = holding is not None and holding.copy is None
            reads_copy = holding is not None and not blocks_training
            self._readers += blocks_training
            self._copy_readers += reads_copy
        try:
            yield holding
        finally:
            with self._changed:
                self._readers -= blocks_training
                self._copy_readers -= reads_copy
                self._changed.notify_all()

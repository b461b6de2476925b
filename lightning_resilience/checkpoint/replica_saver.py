"""Saves a model that every rank has whole: one rank's weights and every rank's own state, as one file."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

from lightning_resilience.checkpoint import archive, optimizer_shards
from lightning_resilience.checkpoint.bookmarks import Bookmark, Bookmarks, Holding, Overtaken
from lightning_resilience.checkpoint.checkpoint_files import CheckpointFiles
from lightning_resilience.checkpoint.names import Checkpoint
from lightning_resilience.checkpoint.plan import Offer
from lightning_resilience.checkpoint.rank_states import RankStates
from lightning_resilience.checkpoint.saved_state import SavedState
from lightning_resilience.checkpoint.slots import Slot, Slots
from lightning_resilience.watch.board import Board
from lightning_resilience.watch.device_queue import DeviceQueue

#: Builds the Lightning checkpoint of a holding, and lists what in it may be inexact.
Assemble = Callable[[Holding], AbstractContextManager[tuple[dict[str, Any], list[str]]]]


class ReplicaSaver:
    """`capture_shard` gives this rank's part of a sharded optimizer's state, at a bookmark whose weights are live."""

    def __init__(
        self,
        board: Board,
        bookmarks: Bookmarks,
        slots: Slots,
        files: CheckpointFiles,
        queue: DeviceQueue,
        assemble: Assemble,
        capture_shard: Callable[[Bookmark], bytes],
    ) -> None:
        self._board, self._bookmarks, self._slots, self._files = board, bookmarks, slots, files
        self._queue, self._assemble, self._capture_shard = queue, assemble, capture_shard
        self._states = RankStates(board, slots)
        self.parts = board.world_size

    def prepare(self) -> None:
        bookmarks = self._bookmarks
        if self._slots.sharded:
            with bookmarks.reading(bookmarks.reached) as holding:
                if holding and holding.copy is None:
                    with self._queue.aside():
                        shard = self._capture_shard(bookmark := holding.bookmark)
                    holding.check_intact()
                    self._slots.write("rescue", bookmark.serial, bookmark.local, shard)

    def offer(self) -> Offer:
        bookmarks, slots, shards = self._bookmarks, self._slots, None
        if slots.sharded:
            shards = [(rank, kept) for rank in self._board.node.processes for kept in slots.serials_with_shard(rank)]
        holdings = [(held.bookmark.serial, held.bookmark.step) for held in bookmarks.holdings()]
        return Offer(bookmarks.reached, holdings, shards, self._queue.is_busy())

    def send(self, serial: int, *, wait: bool) -> None:
        self._states.send(serial, wait=wait)

    def write(self, serial: int, *, wait: bool, exact_only: bool) -> bool:
        with self._bookmarks.reading(serial) as holding:
            if holding is None:
                raise Overtaken
            return self._write(holding, self._states.gather(serial, wait=wait), exact_only)

    def _write(self, holding: Holding, slots: dict[int, Slot], exact_only: bool) -> bool:
        bookmark, rank = holding.bookmark, self._board.rank
        slots[rank] = Slot(bookmark.serial, False, bookmark.local, slots[rank].shard if rank in slots else b"")
        gaps = self._states.gaps(slots)
        shards = [slot.shard for slot in slots.values() if slot.shard]
        lacks_shards = self._slots.sharded and len(shards) < self._board.world_size
        if exact_only and (gaps or lacks_shards):
            return False
        if lacks_shards:
            raise RuntimeError("some rank's part of the optimizer's state did not arrive")
        with self._assemble(holding) as (checkpoint, differences):
            optimizer_shards.merge(shards, checkpoint)
            states = {rank: slot.state for rank, slot in sorted(slots.items())}
            loop, weights = bookmark.shared["loop"], checkpoint["state_dict"]
            SavedState(bookmark.moment, self._board.world_size, loop, states, differences + gaps).add_to(checkpoint)
            finite = archive.are_finite(weights.get(name) for name in loop["modes"]["weights"])  # a mask may hold -inf

            def write(file: BinaryIO) -> None:
                archive.write(checkpoint, file)
                holding.check_intact()

            self._files.add(Checkpoint(bookmark.serial, bookmark.step, finite), write)
        return True

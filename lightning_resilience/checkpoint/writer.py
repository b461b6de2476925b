"""Writes a bookmark, its weights and every rank's own state as one checkpoint."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_resilience import plain
from lightning_resilience.checkpoint import archive, optimizer_shards
from lightning_resilience.checkpoint.archive import Checkpoint
from lightning_resilience.checkpoint.bookmarks import Holding
from lightning_resilience.checkpoint.checkpoint_files import CheckpointFiles
from lightning_resilience.checkpoint.saved_state import SavedState
from lightning_resilience.checkpoint.slots import Slot, Slots
from lightning_resilience.console import name_ranks
from lightning_resilience.watch.board import Board

# The parts of the local state that a provisional record must get right.
_COMPARED_PARTS = ("random numbers", "buffers", "metrics", "logged values")

#: Builds the Lightning checkpoint of a holding, and lists what in it may be inexact.
Assemble = Callable[[Holding], tuple[dict[str, Any], list[str]]]


class Writer:
    def __init__(self, board: Board, slots: Slots, files: CheckpointFiles, assemble: Assemble) -> None:
        self._board, self._slots, self._files, self._assemble = board, slots, files, assemble

    def write(self, holding: Holding, slots: dict[int, Slot], *, exact_only: bool) -> bool:
        """The caller keeps the holding from changing. False if `exact_only` and some rank's state is missing."""
        bookmark, rank = holding.bookmark, self._board.rank
        slots = slots | {
            rank: Slot(bookmark.serial, False, bookmark.local, slots[rank].shard if rank in slots else b"")
        }
        gaps = self._gaps(slots)
        shards = [slot.shard for slot in slots.values() if slot.shard]
        lacks_shards = self._slots.sharded and len(shards) < self._board.world_size
        if exact_only and (gaps or lacks_shards):
            return False
        if lacks_shards:
            raise RuntimeError("some rank's part of the optimizer's state did not arrive")
        checkpoint, differences = self._assemble(holding)
        optimizer_shards.merge(shards, checkpoint)
        states = {rank: slot.state for rank, slot in sorted(slots.items())}
        loop = bookmark.shared["loop"]
        SavedState(bookmark.moment, self._board.world_size, loop, states, differences + gaps).add_to(checkpoint)
        weights = checkpoint["state_dict"]
        finite = archive.are_finite(weights.get(name) for name in loop["modes"]["weights"])  # a mask may hold -inf
        self._files.add(Checkpoint(bookmark.serial, bookmark.step, finite), partial(archive.write, checkpoint))
        return True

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

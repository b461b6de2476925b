"""Saves a sharded model. Each host copies its ranks' snapshots of one step into one folder, and one rank seals it."""

import io
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch

from lightning_resilience import plain
from lightning_resilience.checkpoint import folder_archive, shard_format
from lightning_resilience.checkpoint.bookmarks import Bookmarks, Holding
from lightning_resilience.checkpoint.checkpoint_files import CheckpointFiles
from lightning_resilience.checkpoint.names import Checkpoint
from lightning_resilience.checkpoint.plan import Offer
from lightning_resilience.checkpoint.rank_states import RankStates
from lightning_resilience.checkpoint.saved_state import SavedState
from lightning_resilience.checkpoint.sharded_state import Entry
from lightning_resilience.checkpoint.slots import Slot, Slots
from lightning_resilience.checkpoint.snapshots import Snapshot, Snapshots
from lightning_resilience.files import PARTIAL_SUFFIX, write_whole
from lightning_resilience.watch.board import Board, polls
from lightning_resilience.watch.device_queue import DeviceQueue
from lightning_resilience.watch.parcels import receive_parcel, send_parcel
from lightning_resilience.watch.stalls import polls_while_moving

META = "meta.pt"
#: For each rank, the rank whose files hold its part.
WRITERS = "shard_writers"
_TIME_FOR_SNAPSHOTS = 120.0
_TIME_TO_APPEAR = 10.0

#: This rank's shards at a bookmark whose weights are live, the rest of the checkpoint, and what may be inexact.
Describe = Callable[[Holding], tuple[Iterator[Entry], dict[str, Any], list[str]]]


def rest_of(rank: int) -> str:
    """That rank's own `META`. A callback's state may hold shards too."""
    return f"meta_{rank}.pt"


class ShardedSaver:
    """`roles` has a number for each rank. A step can be saved if some rank of each role has a snapshot of it."""

    def __init__(
        self,
        board: Board,
        bookmarks: Bookmarks,
        slots: Slots,
        files: CheckpointFiles,
        queue: DeviceQueue,
        describe: Describe,
        roles: Sequence[int],
        alias: str | None,
        time_limit: float,
    ) -> None:
        self._board, self._bookmarks, self._files, self._describe = board, bookmarks, files, describe
        self._roles, self._alias, self._time_limit, self._queue = roles, alias, time_limit, queue
        self._states, self._snapshots = RankStates(board, slots), Snapshots(board.node, board.rank)
        self.parts = len(set(roles))

    def keep(self, holding: Holding, *, for_rescue: bool = False) -> None:
        bookmark = holding.bookmark

        def write(file: BinaryIO) -> dict[str, Any]:
            entries, rest, differences = self._describe(holding)
            items, finite = shard_format.write_entries(entries, file)
            rest = plain.copy_to_host(rest)
            holding.check_intact()
            SavedState(bookmark.moment, self._board.world_size, bookmark.shared["loop"], {}, differences).add_to(rest)
            torch.save(rest, meta := io.BytesIO())
            return {"items": items, "finite": finite, "meta": meta.getvalue(), "local": bookmark.local}

        self._snapshots.take(bookmark.serial, bookmark.step, write, for_rescue=for_rescue)

    def prepare(self) -> None:
        with self._bookmarks.reading(self._bookmarks.reached) as holding:
            if holding and holding.bookmark.serial not in dict(self._snapshots.kept_by(self._board.rank)):
                with self._queue.aside():
                    self.keep(holding, for_rescue=True)

    def offer(self) -> Offer:
        board, bookmarks, snapshots = self._board, self._bookmarks, self._snapshots
        kept = {rank: snapshots.kept_by(rank) for rank in board.node.processes}
        shards = [(self._roles[rank], serial) for rank, found in kept.items() for serial, _ in found]
        return Offer(bookmarks.reached, kept[board.rank], shards)

    def send(self, serial: int, *, wait: bool) -> None:
        try:
            with self._opened(serial, wait) as snapshots:
                self._states.send(serial, wait=wait)
                report: dict[str, Any] = {"parts": self._copy(serial, snapshots)}
        except OSError as error:
            report = {"error": str(error)}
        send_parcel(self._board, f"shards.{min(self._board.node.processes)}", str(serial), plain.dumps(report))

    def write(self, serial: int, *, wait: bool, exact_only: bool) -> bool:
        board = self._board
        with self._opened(serial, wait) as snapshots:
            own = next((snapshot for snapshot in snapshots if snapshot.rank == board.rank), None)
            if own is None:
                return False
            description = own.description()
            slots = self._states.gather(serial, wait=wait) | {board.rank: Slot(serial, False, description["local"])}
            gaps = self._states.gaps(slots)
            if gaps and exact_only:
                return False
            try:
                parts = self._await_other_hosts(serial, self._copy(serial, snapshots))
                rest = torch.load(io.BytesIO(description["meta"]), weights_only=False, map_location="cpu")
                saved = SavedState.read(rest, "a snapshot")
                states = {rank: slot.state for rank, slot in sorted(slots.items())}
                saved._replace(ranks=states, differences=saved.differences + gaps).add_to(rest)
                self._seal(Checkpoint(serial, own.step, all(part["finite"] for part in parts.values())), parts, rest)
            except BaseException:
                shutil.rmtree(self._draft(serial), ignore_errors=True)
                raise
        return True

    @contextmanager
    def _opened(self, serial: int, wait: bool) -> Iterator[list[Snapshot]]:
        """This host's snapshots of that bookmark. In a healthy job some may still be being taken."""
        ranks = self._board.node.processes
        with ExitStack() as stack:
            found: dict[int, Snapshot] = {}
            for _ in polls(_TIME_FOR_SNAPSHOTS if wait else 0):
                passed = False
                for snapshot in [s for rank in ranks if rank not in found for s in self._snapshots.open_all(rank)]:
                    if snapshot.serial == serial and snapshot.rank not in found:
                        found[snapshot.rank] = snapshot
                        stack.enter_context(snapshot.file)
                    else:
                        passed = passed or snapshot.serial > serial
                        snapshot.file.close()
                if len(found) == len(ranks) or passed:
                    break
            yield list(found.values())

    def _draft(self, serial: int) -> Path:
        return self._files.folder / f".step-{serial}.{self._board.token}{PARTIAL_SUFFIX}"

    def _copy(self, serial: int, snapshots: Sequence[Snapshot]) -> dict[int, dict[str, Any]]:
        """One rank of each role. Another host's replica may be there too, and is dropped at the end."""
        parts = {}
        self._draft(serial).mkdir(parents=True, exist_ok=True)
        for snapshot in {self._roles[snapshot.rank]: snapshot for snapshot in reversed(snapshots)}.values():
            description = snapshot.description()
            snapshot.file.seek(0)
            with write_whole(self._draft(serial) / shard_format.file_of(snapshot.rank), durable=False) as file:
                checksum = folder_archive.measure(snapshot.file, file.write, snapshot.described_at)
            with write_whole(self._draft(serial) / rest_of(snapshot.rank), durable=False) as file:
                files = {rest_of(snapshot.rank): folder_archive.measure(io.BytesIO(description["meta"]), file.write)}
            files[shard_format.file_of(snapshot.rank)] = checksum
            parts[snapshot.rank] = {"items": description["items"], "finite": description["finite"], "files": files}
        return parts

    def _await_other_hosts(self, serial: int, parts: dict[int, dict[str, Any]]) -> dict[int, dict[str, Any]]:
        board = self._board
        unheard = [leader for leader in board.leaders if leader not in board.node.processes]
        for _ in polls_while_moving(board, [f"sending.{leader}" for leader in unheard], self._time_limit):
            by_role = {self._roles[rank]: rank for rank in sorted(parts, reverse=True)}
            if len(by_role) == self.parts:
                return {rank: parts[rank] for rank in by_role.values()}
            if not unheard or board.store is None or board.store.lost:
                break
            for leader in unheard[:]:
                if data := receive_parcel(board, f"shards.{leader}", str(serial)):
                    unheard.remove(leader)
                    if "error" in (report := plain.loads(data)):
                        raise OSError(f"on the host of rank {leader}: {report['error']}")
                    parts = report["parts"] | parts
        raise RuntimeError("some rank's shards did not arrive")

    def _seal(self, checkpoint: Checkpoint, parts: dict[int, dict[str, Any]], rest: dict[str, Any]) -> None:
        draft = self._draft(checkpoint.serial)
        files = {name: checksum for _, part in sorted(parts.items()) for name, checksum in part["files"].items()}
        writers = {self._roles[rank]: rank for rank in parts}
        rest[WRITERS] = [writers[role] for role in self._roles]
        if not any(files.keys() <= set(os.listdir(draft)) for _ in polls(_TIME_TO_APPEAR)):
            raise OSError(f"a sharded checkpoint needs a folder that all hosts share, and {self._files.folder} is none")
        for spare in set(os.listdir(draft)) - files.keys():
            (draft / spare).unlink(missing_ok=True)
        torch.save(rest, draft / META)
        items = {rank: part["items"] for rank, part in parts.items()}
        (draft / shard_format.METADATA).write_bytes(shard_format.encode_metadata(items, self._alias))
        for name in (META, shard_format.METADATA):
            with (draft / name).open("rb") as file:
                files[name] = folder_archive.measure(file)
        folder_archive.seal(draft, files)
        if (path := self._files.path_of(checkpoint)).exists():  # another save of this step was quicker
            return shutil.rmtree(draft)
        draft.rename(path)

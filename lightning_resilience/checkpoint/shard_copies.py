"""Each rank's shards at a few snapshots, in files in shared memory that outlive its process."""

import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple, TypedDict, cast

from lightning_resilience._util import serialization
from lightning_resilience._util.files import write_whole
from lightning_resilience.comm.node import Node

# A rank may die while the others take a shard copy, so the one before is kept too. The third is for failure time.
_PLACES = ("shards-0", "shards-1", "shards-emergency")
_TRAILER = struct.Struct("<qqQ")  # serial, step, and where the description begins


class Description(TypedDict):
    """What follows the shards in a copy's file: their places, and the rest of the checkpoint."""

    items: list[tuple[Any, ...]]
    finite: bool
    meta: bytes
    local: bytes


class ShardCopy(NamedTuple):
    """One rank's shards at one snapshot."""

    rank: int
    serial: int
    step: int
    #: Open, so that a later shard copy can't take it away. It begins with the shards.
    file: BinaryIO
    described_at: int

    def description(self) -> Description:
        self.file.seek(self.described_at)
        return cast(Description, serialization.loads(self.file.read()))


class ShardCopies:
    """Writes this rank's copies, and reads those of its host."""

    def __init__(self, node: Node, rank: int) -> None:
        self._node, self._rank = node, rank
        self._turn = 0

    def take(self, serial: int, step: int, write: Callable[[BinaryIO], Description], *, for_emergency: bool) -> None:
        path = self._node.file(_PLACES[2 if for_emergency else self._turn % 2], self._rank)
        path.unlink(missing_ok=True)  # first, to spare memory
        with write_whole(path, durable=False) as file:
            description = serialization.dumps(write(file))
            file.write(description + _TRAILER.pack(serial, step, file.tell()))
        self._turn += not for_emergency

    def open_all(self, rank: int) -> list[ShardCopy]:
        """Of any rank on this host. The caller closes them."""
        found = []
        for place in _PLACES:
            with suppress(FileNotFoundError):
                file = self._node.file(place, rank).open("rb")
                file.seek(-_TRAILER.size, 2)
                serial, step, described_at = _TRAILER.unpack(file.read())
                found.append(ShardCopy(rank, serial, step, file, described_at))
        return found

    def kept_by(self, rank: int) -> list[tuple[int, int]]:
        """Their serials and steps."""
        shard_copies = self.open_all(rank)
        for shard_copy in shard_copies:
            shard_copy.file.close()
        return [(shard_copy.serial, shard_copy.step) for shard_copy in shard_copies]

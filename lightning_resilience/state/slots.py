"""Keeps a rank's latest local states in files in shared memory, where they outlive its process."""

import os
import struct
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from lightning_resilience.comm.node import Node

_HEADER = struct.Struct("<q?QQI")  # serial, provisional, the two lengths, checksum

#: `provisional` is taken before a step's backward pass, for a rank that dies between the all-reduce and its snapshot.
#: `pause` belongs to the copy of the weights, which may be many steps old.
#: `emergency` is written at failure time, for a shard that is too large to write at each step.
SlotKind = Literal["snapshot", "provisional", "pause", "emergency"]
_KINDS: tuple[SlotKind, ...] = ("snapshot", "pause", "emergency", "provisional")
# Ranks can be one snapshot apart, so the one before the newest is kept too.
_DEPTH = 2


class Slot(NamedTuple):
    """A rank's own state at one snapshot."""

    serial: int
    provisional: bool
    state: bytes
    #: This rank's part of a sharded optimizer's state.
    shard: bytes = b""

    def encode(self) -> bytes:
        checksum = zlib.crc32(self.shard, zlib.crc32(self.state))
        header = _HEADER.pack(self.serial, self.provisional, len(self.state), len(self.shard), checksum)
        return b"".join([header, self.state, self.shard])

    @classmethod
    def decode(cls, data: bytes) -> "Slot | None":
        """None for a slot whose writer died in the middle."""
        if len(data) < _HEADER.size:
            return None
        serial, provisional, length, shard_length, checksum = _HEADER.unpack_from(data)
        state = data[_HEADER.size : _HEADER.size + length]
        shard = data[_HEADER.size + length : _HEADER.size + length + shard_length]
        return cls(serial, provisional, state, shard) if zlib.crc32(shard, zlib.crc32(state)) == checksum else None


def _read_header(path: Path) -> tuple[int, ...] | None:
    with suppress(FileNotFoundError, struct.error), path.open("rb") as file:
        return _HEADER.unpack(file.read(_HEADER.size))
    return None


class Slots:
    """Writes this rank's slots, and reads those of its host."""

    def __init__(self, node: Node, rank: int, *, sharded: bool = False) -> None:
        self._node, self._rank = node, rank
        #: Whether a rank's state is whole only with its shard.
        self.sharded = sharded
        self._descriptors: dict[str, int] = {}
        self._turns: Counter[SlotKind] = Counter()
        self._newest: dict[SlotKind, int] = {}

    def write(self, kind: SlotKind, serial: int, state: bytes, shard: bytes = b"") -> None:
        """Raises `OSError` when memory is full, where a write to a mapping would kill the process."""
        if self._newest.get(kind) != serial:
            self._turns[kind] += 1
            self._newest[kind] = serial
        name = f"{kind}-{self._turns[kind] % _DEPTH}"
        if name not in self._descriptors:
            self._descriptors[name] = os.open(self._node.file(name, self._rank), os.O_WRONLY | os.O_CREAT, 0o600)
        data = Slot(serial, kind == "provisional", state, shard).encode()
        view, written = memoryview(data), 0
        while written < len(data):  # one write takes 2 GB at most
            written += os.pwrite(self._descriptors[name], view[written:], written)

    def read(self, rank: int, serial: int, kinds: tuple[SlotKind, ...] = _KINDS) -> Slot | None:
        """The best record of any rank on this host at that snapshot."""
        best = None
        for path in self._paths(rank, kinds):
            if (header := _read_header(path)) and header[0] == serial:
                slot = Slot.decode(path.read_bytes())
                if slot and slot.serial == serial:
                    if self.is_final(slot):
                        return slot
                    best = best or slot
        return best

    def is_final(self, slot: Slot | None) -> bool:
        return slot is not None and not slot.provisional and (bool(slot.shard) or not self.sharded)

    def serials_with_shard(self, rank: int) -> list[int]:
        headers = filter(None, map(_read_header, self._paths(rank, _KINDS)))
        return [header[0] for header in headers if header[3] and self.is_final(self.read(rank, header[0]))]

    def _paths(self, rank: int, kinds: tuple[SlotKind, ...]) -> list[Path]:
        return [self._node.file(f"{kind}-{turn}", rank) for kind in kinds for turn in range(_DEPTH)]

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

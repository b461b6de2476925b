"""Keeps a rank's latest local states in files in shared memory, where they outlive its process."""

import os
import struct
import zlib
from collections import Counter
from contextlib import suppress
from typing import Literal, NamedTuple

from lightning_resilience.watch.node import Node

_HEADER = struct.Struct("<q?II")  # serial, provisional, length, checksum

#: `provisional` is taken before a step's backward pass, for a rank that dies between the all-reduce and its bookmark.
#: `pause` belongs to the copy of the weights, which may be many steps old.
Shelf = Literal["bookmark", "provisional", "pause"]
_SHELVES: tuple[Shelf, ...] = ("bookmark", "pause", "provisional")
# Ranks can be one bookmark apart, so the one before the newest is kept too.
_DEPTH = 2


class Slot(NamedTuple):
    serial: int
    provisional: bool
    state: bytes

    def encode(self) -> bytes:
        return _HEADER.pack(self.serial, self.provisional, len(self.state), zlib.crc32(self.state)) + self.state

    @classmethod
    def decode(cls, data: bytes) -> "Slot | None":
        """None for a slot whose writer died in the middle."""
        if len(data) < _HEADER.size:
            return None
        serial, provisional, length, checksum = _HEADER.unpack_from(data)
        state = data[_HEADER.size : _HEADER.size + length]
        return cls(serial, provisional, state) if zlib.crc32(state) == checksum else None


class Slots:
    def __init__(self, node: Node, rank: int) -> None:
        self._node, self._rank = node, rank
        self._descriptors: dict[str, int] = {}
        self._turns: Counter[Shelf] = Counter()
        self._newest: dict[Shelf, int] = {}

    def write(self, shelf: Shelf, serial: int, state: bytes) -> None:
        """Raises `OSError` when memory is full, where a write to a mapping would kill the process."""
        if self._newest.get(shelf) != serial:
            self._turns[shelf] += 1
            self._newest[shelf] = serial
        name = f"{shelf}-{self._turns[shelf] % _DEPTH}"
        if name not in self._descriptors:
            self._descriptors[name] = os.open(self._node.file(name, self._rank), os.O_WRONLY | os.O_CREAT, 0o600)
        data = Slot(serial, shelf == "provisional", state).encode()
        if os.pwrite(self._descriptors[name], data, 0) < len(data):
            raise OSError(f"no space is left in {self._node.path.parent}")

    def read(self, rank: int, serial: int, shelves: tuple[Shelf, ...] = _SHELVES) -> Slot | None:
        """The best record of any rank on this host at that bookmark."""
        for shelf in shelves:
            for turn in range(_DEPTH):
                with suppress(FileNotFoundError):
                    slot = Slot.decode(self._node.file(f"{shelf}-{turn}", rank).read_bytes())
                    if slot and slot.serial == serial:
                        return slot
        return None

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

"""Keeps a rank's latest local states in files in shared memory, where they outlive its process."""

import itertools
import os
import struct
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from lightning_resilience._util import serialization
from lightning_resilience._util.console import trace
from lightning_resilience._util.files import read_bytes
from lightning_resilience.comm.node import Node
from lightning_resilience.comm.scratch import make_private
from lightning_resilience.state.journal import Extent, Journal, Journals, has_entries

_HEADER = struct.Struct("<q??QQI")  # serial, the two flags, the two lengths, checksum

#: `provisional` is taken before a step's backward pass, for a rank that dies between the all-reduce and its snapshot.
#: `pause` belongs to the copy of the weights, which may be many steps old.
#: `emergency` is written at failure time, for a shard that is too large to write at each step.
#: `notes` are on the latest steps, to check a resume by.
SlotKind = Literal["snapshot", "provisional", "pause", "emergency", "notes"]
_KINDS: tuple[SlotKind, ...] = ("snapshot", "pause", "emergency", "provisional")
# Ranks can be one snapshot apart, so the one before the newest is kept too.
# Each of the two may amend a provisional state, and a third is of the step under way.
_DEPTHS: dict[SlotKind, int] = {"snapshot": 2, "provisional": 3, "pause": 2, "emergency": 2, "notes": 2}
NOTES = "notes"


def merge(base: bytes, changes: bytes) -> bytes:
    return serialization.dumps(serialization.loads(base) | serialization.loads(changes)) if base else changes


class Slot(NamedTuple):
    """A rank's own state at one snapshot."""

    serial: int
    provisional: bool
    state: bytes
    #: This rank's part of a sharded optimizer's state.
    shard: bytes = b""
    #: False while its rank may yet write the rest of its journals.
    is_whole: bool = True
    #: Whether `state` has only what may differ from the provisional one of its serial.
    amends: bool = False

    def encode(self) -> bytes:
        checksum = zlib.crc32(self.shard, zlib.crc32(self.state))
        header = _HEADER.pack(self.serial, self.provisional, self.amends, len(self.state), len(self.shard), checksum)
        return b"".join([header, self.state, self.shard])

    @classmethod
    def decode(cls, data: bytes) -> "Slot | None":
        """None for a slot whose writer died in the middle."""
        if len(data) < _HEADER.size:
            return None
        serial, provisional, amends, length, shard_length, checksum = _HEADER.unpack_from(data)
        state = data[_HEADER.size : _HEADER.size + length]
        shard = data[_HEADER.size + length : _HEADER.size + length + shard_length]
        is_intact = zlib.crc32(shard, zlib.crc32(state)) == checksum
        return cls(serial, provisional, state, shard, amends=amends) if is_intact else None


def _read_header(path: Path) -> tuple[int, ...] | None:
    with suppress(OSError, struct.error), path.open("rb") as file:
        return _HEADER.unpack(file.read(_HEADER.size))
    return None


class Slots:
    """Writes this rank's slots and their journals, and reads those of its host."""

    def __init__(self, node: Node, rank: int, *, sharded: bool = False) -> None:
        self._node, self._rank, self._folder = node, rank, node.path
        #: Whether a rank's state is whole only with its shard.
        self.sharded = sharded
        self._descriptors: dict[str, int] = {}
        self._turns: Counter[SlotKind] = Counter()
        self._newest: dict[SlotKind, int] = {}
        #: For each slot, its serial and the journals that it refers to.
        self._extents: dict[str, tuple[int, Sequence[Extent]]] = {}
        #: The newest provisional slot's name and contents.
        self._provisional = "", b""

    def write(
        self, kind: SlotKind, serial: int, state: bytes, shard: bytes = b"", extents: Sequence[Extent] | None = None
    ) -> None:
        """Without `extents`, it is for a save of a snapshot that has a slot already."""
        self._put(self._name_for(kind, serial), Slot(serial, False, state, shard).encode(), serial, extents)

    def write_provisional(self, serial: int, state: bytes, extents: Sequence[Extent]) -> None:
        """It takes the place of the last one, unless a snapshot has amended that."""
        name = f"provisional-{self._turns['provisional'] % _DEPTHS['provisional']}"
        self._provisional = name, Slot(serial, True, state).encode()
        self._put(*self._provisional, serial, extents)

    def amend(self, serial: int, changes: bytes, shard: bytes, extents: Sequence[Extent]) -> None:
        """Write the snapshot of the last provisional state's step."""
        self._put(
            self._name_for("snapshot", serial),
            Slot(serial, False, changes, shard, amends=True).encode(),
            serial,
            extents,
        )
        if (name := self._provisional[0]) not in self._descriptors:  # its folder has gone since
            self._put(*self._provisional, serial, ())
        self._turns["provisional"] += 1
        self._release(self._extents.pop(name, (0, ()))[1])

    def _name_for(self, kind: SlotKind, serial: int) -> str:
        if self._newest.get(kind) != serial:
            self._turns[kind] += 1
            self._newest[kind] = serial
        return f"{kind}-{self._turns[kind] % _DEPTHS[kind]}"

    def _put(self, name: str, data: bytes, serial: int, extents: Sequence[Extent] | None) -> None:
        replaced = self._extents.get(name, (0, ()))[1]
        self._extents[name] = serial, self.complete(serial) if extents is None else extents
        if extents:
            self._write_journals(extents, for_save=False)
        try:
            self._write_file(name, data)
        except OSError as error:  # a write to a mapping would have killed the process
            self._move_to_spare(error)
            with suppress(OSError):
                self._write_file(name, data)
        self._release(replaced)

    def _release(self, extents: Sequence[Extent]) -> None:
        for unused in {journal.name for journal, _ in extents} - self._journals().keys() if extents else ():
            self._node.remove(unused)

    def complete(self, serial: int) -> Sequence[Extent]:
        """Write what was beyond the budget at that snapshot. On any thread."""
        slots = self._extents.copy().items()
        extents = next((found for name, (at, found) in slots if at == serial and name[:4] in ("snap", "paus")), ())
        self._write_journals(extents, for_save=True)
        return extents

    def complete_up_to(self, reached: int) -> None:
        for serial, _ in self._extents.copy().values():
            if serial <= reached:
                self.complete(serial)

    def read(self, rank: int, serial: int, kinds: tuple[SlotKind, ...] = _KINDS) -> Slot | None:
        """The best record of any rank on this host at that snapshot, with all that a checkpoint holds of it."""
        best = None
        for path, slot in self._slots_of(rank, kinds, serial):
            base = self.read_provisional(serial, rank) if slot.amends else None
            if slot.amends and base is None:
                continue
            state, is_whole = self.fill_in(rank, merge(base.state if base else b"", slot.state))
            slot = Slot(serial, slot.provisional, state, slot.shard, is_whole or path.name.startswith("pause"))
            if self.is_final(slot):
                return slot
            best = best or slot
        return best

    def fill_in(self, rank: int, state: bytes) -> tuple[bytes, bool]:
        """Add its journals' contents and the rank's notes to a state, and say if the journals are whole."""
        found = serialization.loads(state)
        counts, notes = found.get(Journals.key, {}), [slot for _, slot in self._slots_of(rank, ("notes",))]
        found[Journals.key] = contents = {name: self._node.read(name) for name in counts}
        found[NOTES] = serialization.loads(max(notes).state) if notes else {}
        return serialization.dumps(found), all(has_entries(contents[name], count) for name, count in counts.items())

    def read_provisional(self, serial: int, rank: int) -> Slot | None:
        """As it was written."""
        return next((slot for _, slot in self._slots_of(rank, ("provisional",), serial)), None)

    def is_final(self, slot: Slot | None) -> bool:
        return slot is not None and not slot.provisional and slot.is_whole and (bool(slot.shard) or not self.sharded)

    def serials_with_shard(self, rank: int) -> list[int]:
        return [slot.serial for _, slot in self._slots_of(rank, _KINDS) if slot.shard]

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _slots_of(self, rank: int, kinds: Sequence[SlotKind], serial: int | None = None) -> Iterator[tuple[Path, Slot]]:
        places = itertools.product(kinds, (self._node.spare, self._node.path))
        for path in (folder / f"{kind}-{turn}.{rank}" for kind, folder in places for turn in range(_DEPTHS[kind])):
            if (header := _read_header(path)) and serial in (None, header[0]) and path.stat().st_uid == os.getuid():
                slot = Slot.decode(read_bytes(path) or b"")
                if slot and serial in (None, slot.serial):
                    yield path, slot

    def _journals(self) -> dict[str, Journal]:
        return {journal.name: journal for _, extents in self._extents.copy().values() for journal, _ in extents}

    def _write_journals(self, extents: Sequence[Extent], *, for_save: bool) -> None:
        for journal, count in extents:
            try:
                journal.write(self._folder / journal.name, count, for_save=for_save)
            except OSError as error:
                self._node.remove(journal.name)
                self._move_to_spare(error)
            except Exception as error:  # it has changed since; the resume will name it
                trace("%s is lost: %r", journal.name, error)

    def _write_file(self, name: str, data: bytes) -> None:
        if name in self._descriptors and not os.fstat(self._descriptors[name]).st_nlink:
            self._begin_anew()
        if name not in self._descriptors:
            make_private(self._folder)
            self._descriptors[name] = os.open(self._folder / f"{name}.{self._rank}", os.O_WRONLY | os.O_CREAT, 0o600)
        view, written = memoryview(data), 0
        while written < len(data):  # one write takes 2 GB at most
            written += os.pwrite(self._descriptors[name], view[written:], written)

    def _move_to_spare(self, error: OSError) -> None:
        self._node.warn(error.strerror)
        if self._folder != self._node.spare and not isinstance(error, FileNotFoundError):
            self._folder = self._node.spare
            self._begin_anew()
            with suppress(OSError):
                make_private(self._folder)

    def _begin_anew(self) -> None:
        self.close()
        for journal in self._journals().values():
            journal.is_lost = True

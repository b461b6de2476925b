"""A rank's state in a few bytes of shared memory, which its host's other ranks can read even after its death."""

import mmap
import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

_LONGEST_NAME = 96
_POSITION = struct.Struct(f"<qqq?ddd16s{_LONGEST_NAME}s")
_PULSE = struct.Struct("<qqq????")
_CHECKSUM = struct.Struct("<I")
_PULSE_AT = _POSITION.size + _CHECKSUM.size
_SIZE = _PULSE_AT + _PULSE.size + _CHECKSUM.size
_NOTES_BYTES = 512
_END = _SIZE + _NOTES_BYTES + _CHECKSUM.size


class Position(NamedTuple):
    """Where the training thread is. Only that thread writes it."""

    #: Grows with every change of phase, so a reader needs no clock in common with the writer.
    progress: int
    step: int
    snapshot: int
    finished: bool
    limit: float
    risk: float
    warning: float
    default_timeout: str
    phase: str


class Pulse(NamedTuple):
    """What the rank's watchdog saw at its last look. Only the watchdog writes it."""

    beat: int = 0
    #: The `Position.progress` to which the flags below apply.
    progress: int = -1
    collectives: int = 0
    waiting: bool = False
    debugging: bool = False
    overdue: bool = False
    #: Whether its stack shows a wait, where `waiting` also goes by the counts of collectives.
    blocked: bool = False


class Heartbeat(NamedTuple):
    """The parts of a page that watchdogs read."""

    position: Position
    pulse: Pulse


class HeartbeatPage:
    """One rank's mapped file. Each part has one writer, and a checksum in place of a lock."""

    def __init__(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            # Allocate with a real write past the end: touching a sparse page of a full tmpfs raises SIGBUS.
            os.pwrite(descriptor, b"\0", _END)
            self._memory = mmap.mmap(descriptor, _END)
        finally:
            os.close(descriptor)

    def write_position(self, position: Position) -> None:
        packed = _POSITION.pack(*position[:-2], position.default_timeout.encode(), position.phase.encode())
        self._memory[:_PULSE_AT] = _seal(packed)

    def write_pulse(self, pulse: Pulse) -> None:
        self._memory[_PULSE_AT:_SIZE] = _seal(_PULSE.pack(*pulse))

    def write_notes(self, notes: bytes) -> None:
        """On the latest steps, to check a resume by. They come back padded with zeros."""
        self._memory[_SIZE:] = _seal(notes.ljust(_NOTES_BYTES, b"\0"))

    def read_notes(self) -> bytes | None:
        return _unseal(self._memory[_SIZE:]) or _unseal(self._memory[_SIZE:])

    def raw(self) -> bytes:
        return self._memory[:_SIZE]

    def read(self) -> Heartbeat | None:
        return decode(self.raw()) or decode(self.raw())


def decode(raw: bytes) -> Heartbeat | None:
    """None if the position was not written yet, or was read while it was being written."""
    position, pulse = _unseal(raw[:_PULSE_AT]), _unseal(raw[_PULSE_AT:])
    if position is None or len(raw) != _SIZE:
        return None
    fields = [
        value.rstrip(b"\0").decode(errors="ignore") if isinstance(value, bytes) else value
        for value in _POSITION.unpack(position)
    ]
    return Heartbeat(Position._make(fields), Pulse._make(_PULSE.unpack(pulse)) if pulse else Pulse())


def _seal(data: bytes) -> bytes:
    return data + _CHECKSUM.pack(zlib.crc32(data))


def _unseal(sealed: bytes) -> bytes | None:
    data = sealed[: -_CHECKSUM.size]
    return data if _seal(data) == sealed else None

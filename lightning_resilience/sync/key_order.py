"""Notices ranks that reduce their logged keys in different orders, which mixes the values up and hangs nothing."""

import json
import zlib
from collections import defaultdict, deque
from dataclasses import dataclass, field

from lightning_resilience._util.console import say
from lightning_resilience.comm.control_store import ControlStore

_NAMES_KEPT = 128


@dataclass
class _Stream:
    """The keys that one hook has reduced."""

    count: int = 0
    checksum: int = 0
    names: deque[str] = field(default_factory=lambda: deque(maxlen=_NAMES_KEPT))


class KeyOrder:
    """Compares a running checksum with the first rank to get that far, at doubling intervals and at the end."""

    def __init__(self, control: ControlStore) -> None:
        self._control = control
        self._streams: dict[str, _Stream] = defaultdict(_Stream)
        self._warned = False

    def note(self, stream_name: str, key: str) -> None:
        """A collective begins that reduces `key`. Each hook has a stream of its own, so that it is checked early."""
        stream = self._streams[stream_name]
        if stream.count and not stream.count & (stream.count - 1):
            self._compare(stream_name, stream)  # only what has ended: an extra key hangs, and gets a verdict
            # The collectives since show that all ranks are past the comparison before.
            self._control.remove(f"key-order-{stream_name}-{stream.count // 2}")
        stream.count += 1
        stream.checksum = zlib.crc32(ascii(key).encode(), stream.checksum)
        stream.names.append(key)

    def finish(self) -> None:
        for name, stream in self._streams.items():
            self._compare(name, stream)

    def _compare(self, name: str, stream: _Stream) -> None:
        control = self._control
        if self._warned:
            return
        own = json.dumps([control.rank, stream.checksum, list(stream.names)]).encode()
        rank, checksum, names = json.loads(control.put_once(f"key-order-{name}-{stream.count}", own))
        if checksum == stream.checksum:
            return
        self._warned = True
        if control.claim("key-order"):
            pair = next(
                ((ours, theirs) for ours, theirs in zip(stream.names, names, strict=False) if ours != theirs), None
            )
            ours, theirs = map(repr, pair) if pair else ("one key", "another")
            say(
                f"the ranks log different keys, or in a different order, so synced values are mixed up: {ours} of rank "
                f"{control.rank} was reduced with {theirs} of rank {rank}. Log the same keys in the same order on "
                "every rank; the order of a set differs between processes."
            )

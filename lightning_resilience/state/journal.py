"""State that is too large to write in each step: it goes to files that only grow, and a step notes how far."""

import io
import pickle
import secrets
import struct
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lightning_resilience._util.progress import note_progress
from lightning_resilience._util.serialization import PlainUnpickler
from lightning_resilience.state.source import RankState, StateSource

DEFAULT_BUDGET = 64 * 2**20
#: Beyond the budget, this much is held in the process, and written only for a save.
MOST_HELD = 256 * 2**20
_COUNT = struct.Struct("<Q")

#: "now" outlives the rank. "later" is written by a rank that is still alive.
When = Literal["now", "later"]
#: A journal's name, and a number of its entries.
Reference = tuple[str, int]


class NotRecorded(Exception):
    """The value was too large, or its rank died before it could write it."""


class Journal:
    """A list of plain data. The training thread appends, and any thread writes."""

    def __init__(self) -> None:
        self.name, self.count, self.size = f"journal-{secrets.token_hex(6)}", 0, 0
        #: Whether its file is gone or torn, so that its owner must begin another.
        self.is_lost = False
        self.unwritten: deque[Any] = deque()
        self._written, self._writing = 0, threading.Lock()

    def append(self, entry: Any | Callable[[], Any], size: int) -> None:
        """A function is called only once its result is needed."""
        self.unwritten.append(entry)
        self.count, self.size = self.count + 1, self.size + size

    def write(self, path: Path, count: int, *, for_save: bool) -> None:
        def has_next() -> bool:
            return not self.is_lost and self._written < count and (for_save or not callable(self.unwritten[0]))

        if not has_next():
            return
        with self._writing:
            try:
                with path.open("r+b" if self._written else "wb") as file:
                    while has_next():
                        entry = self.unwritten[0]
                        file.seek(max(file.seek(0, io.SEEK_END), _COUNT.size))
                        pickle.dump(entry() if callable(entry) else entry, file, protocol=5)
                        self.unwritten.popleft()
                        self._written += 1
                        note_progress()
                    file.seek(0)
                    file.write(_COUNT.pack(self._written))
            except BaseException:
                self.is_lost = True
                raise


def has_entries(data: bytes | None, count: int) -> bool:
    return data is not None and len(data) >= _COUNT.size and _COUNT.unpack_from(data)[0] >= count


class Extent(NamedTuple):
    """How far a journal went at one moment."""

    journal: Journal
    entries: int


class Journals(StateSource):
    """Comes before the sources that use it. Its state lists their journals, and in a checkpoint holds them."""

    key, needs_end_of_step = "journals", False

    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._loaded: dict[str, bytes | None] = {}
        self.capture()

    def capture(self) -> dict[str, int]:
        self.extents: list[Extent] = []
        self._counts: dict[str, int] = {}
        self._spent = {"now": 0, "later": 0}
        return self._counts

    def admit(self, size: int) -> When | None:
        """None if there is no room for that many bytes."""
        when: When = "now" if self._spent["now"] + size <= self._budget else "later"
        if when == "later" and self._spent[when] + size > MOST_HELD:
            return None
        self._spent[when] += size
        return when

    def note(self, journal: Journal, count: int) -> Reference:
        if not journal.is_lost:
            self.extents.append(Extent(journal, count))
            self._counts[journal.name] = max(count, self._counts.get(journal.name, 0))
        return journal.name, count

    def load(self, state: RankState) -> None:
        """Before any source is restored. An empty state lets go of the contents again."""
        self._loaded = state.get(self.key, {})

    def read(self, reference: Reference | None) -> list[Any]:
        name, count = reference or ("", 1)
        if not has_entries(data := self._loaded.get(name), count):
            raise NotRecorded
        (file := io.BytesIO(data or b"")).seek(_COUNT.size)
        return [PlainUnpickler(file).load() for _ in range(count)]

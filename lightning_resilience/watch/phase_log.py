"""Where one rank's time has gone, in bounded memory."""

import itertools
import statistics
import time
from collections import deque

_MOST_SEGMENTS = 1000
_RECENT_STEPS = 200


class PhaseLog:
    """The training thread writes it. Readers take copies."""

    def __init__(self) -> None:
        #: When each phase began, as a Unix time. A long run keeps only the longer ones.
        self.segments = [(time.time(), "startup")]
        self._spent: dict[str, float] = {}
        self._current = self.segments[0]
        self._steps: deque[float] = deque(maxlen=_RECENT_STEPS)

    def note(self, name: str) -> None:
        began, before = self._current
        if name == before:
            return
        self._current = time.time(), name
        self._spent[before] = self._spent.get(before, 0.0) + self._current[0] - began
        self.segments.append(self._current)
        if len(self.segments) > _MOST_SEGMENTS:  # the shortest would not show in a picture anyway
            lengths = [end[0] - start[0] for start, end in itertools.pairwise(self.segments)]
            cut = statistics.median(lengths)
            kept = [segment for segment, length in zip(self.segments, lengths, strict=False) if length > cut]
            self.segments = [*kept, self._current]

    def note_step(self, seconds: float) -> None:
        self._steps.append(seconds)

    def spent(self) -> dict[str, float]:
        (began, name), spent = self._current, dict(self._spent)
        return spent | {name: spent.get(name, 0.0) + time.time() - began}

    def step_seconds(self) -> dict[str, float] | None:
        steps = list(self._steps.copy())
        return {"median": statistics.median(steps), "longest": max(steps)} if steps else None

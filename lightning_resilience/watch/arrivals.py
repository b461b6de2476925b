"""How many collectives a rank's GPU has come to. One whose own kernel is stuck comes to fewer than its peers."""

from collections import Counter, defaultdict, deque
from functools import partial

import torch

from lightning_resilience._compat.torch_private import after_backward_kernels
from lightning_resilience.watch.device_queue import DeviceQueue, Event

# CUDA lets the host run about this many launches ahead.
_MOST_MARKS = 1024


class Arrivals:
    """Marks the stream before each collective. Only a verdict looks at the marks."""

    def __init__(self, queue: DeviceQueue) -> None:
        self._queue = queue
        self._counts: Counter[str] = Counter()
        self._marks: dict[str, deque[Event | None]] = defaultdict(partial(deque, maxlen=_MOST_MARKS))

    def note(self, group: str) -> None:
        if self._queue.runs_behind:
            self._marks[group].append(self._queue.mark())
            self._counts[group] += 1

    def note_backward(self, loss: torch.Tensor) -> None:
        """DDP begins its all-reduces in native code, between the start and the end of the backward pass."""
        if self._queue.runs_behind and loss.requires_grad and not self._queue.is_capturing:
            self.note("backward")
            after_backward_kernels(loss, partial(self.note, "backward"))

    def count(self) -> dict[str, int]:
        """Empty if the device can't be asked."""
        counts = {}
        for group, marks in list(self._marks.items()):
            reached = [self._queue.has_reached(mark) for mark in marks.copy()]
            if None in reached:
                return {}
            counts[group] = self._counts[group] - reached.count(False)
        return counts

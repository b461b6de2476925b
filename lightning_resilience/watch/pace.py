"""Splits the time of a few steps into loading, computing, and waiting for other ranks."""

import itertools
import threading
import time
from collections import Counter
from typing import Any, Literal

import torch.distributed as dist

from lightning_resilience._util.patches import Patches
from lightning_resilience.diagnosis.stacks import WRAPPER, mark
from lightning_resilience.watch.device_queue import DeviceQueue

Activity = Literal["data", "compute", "waiting"]


class PaceTimer:
    """On a GPU the marks are events in the stream, so that the host never has to wait for one."""

    def __init__(self, queue: DeviceQueue, patches: Patches) -> None:
        self._queue = queue
        self._steps: list[list[tuple[Activity, Any]]] = []
        self._thread = threading.get_ident()
        # gloo blocks in `wait`. NCCL's blocking calls hold up the stream as they begin.
        names = ["allreduce", "broadcast", "barrier", "allgather"] if queue.runs_behind else []
        for owner, name in [(dist.Work, "wait"), *((dist.ProcessGroup, name) for name in names)]:
            self._count_as_waiting(owner, name, patches)

    def begin_step(self) -> None:
        self._steps.append([])
        self.begin("data")

    def begin(self, activity: Activity) -> None:
        if (mark := self._queue.mark(timed=True) if self._queue.runs_behind else time.perf_counter()) is not None:
            self._steps[-1].append((activity, mark))

    def recount_as(self, activity: Activity) -> None:
        """Change what the time since the last mark counts as."""
        self._steps[-1][-1] = activity, self._steps[-1][-1][1]

    def totals(self) -> list[Counter[Activity]] | None:
        """None until the device has got that far."""
        on_gpu = self._queue.runs_behind
        if on_gpu and not all(mark.query() for marks in self._steps[::-1] for _, mark in marks):
            return None
        totals: list[Any] = [Counter() for _ in self._steps]
        for seconds, marks in zip(totals, self._steps, strict=True):
            for (activity, start), (_, end) in itertools.pairwise(marks):
                seconds[activity] += start.elapsed_time(end) / 1000 if on_gpu else end - start
        return totals

    def _count_as_waiting(self, owner: type, name: str, patches: Patches) -> None:
        original = getattr(owner, name)

        @mark(WRAPPER)
        def wait(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread or not self._steps:
                return original(*args, **kwargs)
            activity = self._steps[-1][-1][0]
            self.begin("waiting")
            try:
                return original(*args, **kwargs)
            finally:
                self.begin(activity)

        patches.replace(owner, name, wait)

"""Splits the time of a few steps into loading, computing, and waiting for other ranks."""

import itertools
import threading
import time
from collections import Counter
from typing import Any, Literal

import torch
import torch.distributed as dist

from lightning_resilience.patches import Patches

Activity = Literal["data", "compute", "waiting"]


class PaceTimer:
    """On a GPU the marks are events in the stream, so that the host never has to wait for one."""

    def __init__(self, device: torch.device, patches: Patches) -> None:
        self._device = device
        self._steps: list[list[tuple[Activity, Any]]] = []
        self._thread = threading.get_ident()
        # gloo blocks in `wait`. NCCL's blocking calls hold up the stream as they begin.
        names = ["allreduce", "broadcast", "barrier", "allgather"] if device.type == "cuda" else []
        for owner, name in [(dist.Work, "wait"), *((dist.ProcessGroup, name) for name in names)]:
            self._count_as_waiting(owner, name, patches)

    def begin_step(self) -> None:
        self._steps.append([])
        self.begin("data")

    def begin(self, activity: Activity) -> None:
        if self._device.type == "cuda":
            mark: Any = torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
        else:
            mark = time.perf_counter()
        self._steps[-1].append((activity, mark))

    def recount_as(self, activity: Activity) -> None:
        """Change what the time since the last mark counts as."""
        self._steps[-1][-1] = activity, self._steps[-1][-1][1]

    def totals(self) -> list[Counter[Activity]] | None:
        """None until the device has got that far."""
        on_gpu = self._device.type == "cuda"
        if on_gpu and not self._steps[-1][-1][1].query():
            return None
        totals: list[Any] = [Counter() for _ in self._steps]
        for seconds, marks in zip(totals, self._steps, strict=True):
            for (activity, start), (_, end) in itertools.pairwise(marks):
                seconds[activity] += start.elapsed_time(end) / 1000 if on_gpu else end - start
        return totals

    def _count_as_waiting(self, owner: type, name: str, patches: Patches) -> None:
        entry, original = vars(owner)[name], getattr(owner, name)

        def wait(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread or not self._steps:
                return original(*args, **kwargs)
            activity = self._steps[-1][-1][0]
            self.begin("waiting")
            try:
                return original(*args, **kwargs)
            finally:
                self.begin(activity)

        setattr(owner, name, wait)
        patches.on_undo(lambda: setattr(owner, name, entry))

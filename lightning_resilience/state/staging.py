"""Brings a step's small tensors from a GPU to the host in a few copies, which nothing waits for."""

from collections.abc import Callable

import torch

from lightning_resilience._util import serialization
from lightning_resilience.state.source import RankState
from lightning_resilience.watch.device_queue import DeviceQueue

_LEAST_BYTES = 2**16


class Staged:
    """Plain data whose tensors' contents are on their way."""

    def __init__(self, state: RankState, fill: Callable[[], None] = lambda: None) -> None:
        self.state, self._fill = state, fill

    def finish(self) -> RankState:
        """Once, after the device has made the copies, and in the order of staging: states may share their entries."""
        self._fill()
        return self.state


class Staging:
    """Owns the pinned memory that the copies go into."""

    def __init__(self, queue: DeviceQueue) -> None:
        self._queue = queue
        # Used again and never freed: freeing pinned memory after the context has broken ends the process.
        self._free: list[torch.Tensor] = []
        self._all: list[torch.Tensor] = []

    def stage(self, capture: Callable[[], RankState]) -> Staged:
        if not self._queue.runs_behind:
            return Staged(capture())
        noted: dict[torch.dtype, list[tuple[torch.Tensor, bytearray]]] = {}

        def note(tensor: torch.Tensor) -> bytearray | None:
            if not self._queue.holds(tensor):
                return None
            noted.setdefault(tensor.dtype, []).append((tensor, target := bytearray(tensor.nbytes)))
            return target

        with serialization.packing_later(note):
            state = capture()
        targets = [target for alike in noted.values() for _, target in alike]
        memory, at = self._take(sum(map(len, targets))), 0
        with torch.no_grad():
            for alike in noted.values():
                whole = torch.cat([tensor.reshape(-1) for tensor, _ in alike]).view(torch.uint8)
                memory[at : (at := at + len(whole))].copy_(whole, non_blocking=True)

        def fill() -> None:
            contents, at = memory.numpy().data, 0
            for target in targets:
                target[:] = contents[at : (at := at + len(target))]
            self._free.append(memory)

        return Staged(state, fill)

    def _take(self, size: int) -> torch.Tensor:
        while self._free:
            if len(memory := self._free.pop()) >= size:
                return memory
        self._all.append(torch.empty(max(2 * size, _LEAST_BYTES), dtype=torch.uint8, pin_memory=True))
        return self._all[-1]

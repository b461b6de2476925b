"""The work that a GPU has yet to do. The host runs ahead of it, so only an event tells the weights' step."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

import torch


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class DeviceQueue:
    """A CPU's, which has always done all that it was given."""

    runs_behind = False

    def mark(self) -> Event | None:
        """An event that fires when all that is queued now has run."""
        return None

    def is_busy(self) -> bool:
        return False

    def is_broken(self) -> bool:
        return False

    def aside(self) -> AbstractContextManager[object]:
        """For copies that must not queue up behind training, which may be stuck in a collective."""
        return nullcontext()


class CudaQueue(DeviceQueue):
    runs_behind = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._side: torch.cuda.Stream | None = None

    def mark(self) -> Event:
        self._side = self._side or torch.cuda.Stream(self._device)  # now, since making one may wait for the device
        event: Event = torch.cuda.current_stream(self._device).record_event()
        return event

    def is_busy(self) -> bool:
        return self._query() is False

    def is_broken(self) -> bool:
        return self._query() is None

    @contextmanager
    def aside(self) -> Iterator[None]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._side):
            yield

    def _query(self) -> bool | None:
        try:
            return not torch.cuda.is_initialized() or torch.cuda.default_stream(self._device).query()
        except RuntimeError:  # after an illegal access or an ECC error, every call raises
            return None


def queue_of(device: torch.device) -> DeviceQueue:
    return CudaQueue(device) if device.type == "cuda" else DeviceQueue()


def wait_for_device(event: Event | None) -> None:
    """A verdict knows this function by its name, and does not blame a rank for waiting in it."""
    if event is not None:
        event.synchronize()

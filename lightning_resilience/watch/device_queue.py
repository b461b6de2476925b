"""The work that a GPU has yet to do. The host runs ahead of it, so only an event tells the weights' step."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch

from lightning_resilience._compat.torch_private import computing_on_host
from lightning_resilience._util.patches import Patches
from lightning_resilience._util.progress import note_progress
from lightning_resilience.diagnosis.stacks import DEVICE_QUEUE, mark

_RESERVED_BYTES = 16 * 2**20


class Event(Protocol):
    """What we use of `torch.cuda.Event`."""

    def query(self) -> bool: ...
    def synchronize(self) -> None: ...
    def elapsed_time(self, end: Any) -> float: ...


class DeviceQueue:
    """A CPU's, which has always done all that it was given. Only `mark` belongs to the training thread."""

    runs_behind = False
    #: Whether the training thread is recording a CUDA graph, in which nothing runs and nothing may be waited for.
    is_capturing = False

    def holds(self, tensor: torch.Tensor) -> bool:
        return False

    def mark(self, *, timed: bool = False) -> Event | None:
        """An event that fires when all that is queued now has run. None if there is nothing to wait for."""
        return None

    def has_reached(self, event: Event | None) -> bool | None:
        """None if the device can't be asked."""
        return True

    def is_busy(self) -> bool:
        return False

    def is_readable(self) -> bool:
        return True

    def prepare_to_read(self) -> None:
        """Set aside now what `aside` needs, since that can't be had from a device that is stuck."""

    def aside(self) -> AbstractContextManager[object]:
        """For reading the state from another thread, without queueing up behind training."""
        return nullcontext()


class _Captures:
    """A call to CUDA from any other thread would break a graph's capture, so the two take turns."""

    def __init__(self, patches: Patches) -> None:
        self.active = self._callers = 0
        self._changed = threading.Condition()
        begin, end = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.capture_end

        def capture_begin(*args: Any, **kwargs: Any) -> None:
            with self._changed:
                self.active += 1
                self._changed.wait_for(lambda: not self._callers)
            try:
                begin(*args, **kwargs)
            except BaseException:
                self.active -= 1
                raise

        def capture_end(*args: Any, **kwargs: Any) -> None:
            try:
                end(*args, **kwargs)
            finally:
                self.active = max(self.active - 1, 0)

        patches.replace(torch.cuda.CUDAGraph, "capture_begin", capture_begin)
        patches.replace(torch.cuda.CUDAGraph, "capture_end", capture_end)

    @contextmanager
    def excluded(self) -> Iterator[None]:
        with self._changed:
            if self.active:
                raise RuntimeError("a CUDA graph is being captured")
            self._callers += 1
        try:
            yield
        finally:
            with self._changed:
                self._callers -= 1
                self._changed.notify_all()


class CudaQueue(DeviceQueue):
    """The stream that training runs on."""

    runs_behind = True

    def __init__(self, device: torch.device, patches: Patches) -> None:
        self._device, self._captures = device, _Captures(patches)
        self._stream: torch.cuda.Stream | None = None
        self._side: torch.cuda.Stream | None = None
        self._reserved = torch.empty(0, dtype=torch.uint8)
        self._using_reserved = threading.Lock()

    @property
    def is_capturing(self) -> bool:  # type: ignore[override]
        return bool(self._captures.active)

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self._device

    def mark(self, *, timed: bool = False) -> Event | None:
        if self.is_capturing:
            return None
        event: Any = torch.cuda.Event(enable_timing=timed)
        torch.cuda.current_stream(self._device).record_event(event)
        return event  # type: ignore[no-any-return]

    def has_reached(self, event: Event | None) -> bool | None:
        return event is None or self._ask(event.query)

    def is_busy(self) -> bool:
        return self._ask(self._is_idle) is False

    def is_readable(self) -> bool:
        return self._ask(self._is_idle) is not None

    def prepare_to_read(self) -> None:
        self._stream, self._side = torch.cuda.current_stream(self._device), torch.cuda.Stream(self._device)
        self._reserved = torch.empty(_RESERVED_BYTES, dtype=torch.uint8, pin_memory=True)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Loading a kernel or allocating memory may wait for a busy device, so then the host does the computing."""
        with (
            torch.cuda.device(self._device),
            torch.cuda.stream(self._side),
            computing_on_host(self.holds, self._fetch) if self.is_busy() else self._captures.excluded(),
        ):
            yield

    def _fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        """By plain copies of its bytes, through the reserved memory."""
        span = tensor.numel() and 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        source = tensor.detach().as_strided((span,), (1,)).view(torch.uint8)
        target = torch.empty(len(source), dtype=torch.uint8)
        for part, into in zip(source.split(_RESERVED_BYTES), target.split(_RESERVED_BYTES), strict=True):
            with self._using_reserved, self._captures.excluded():
                into.copy_(self._reserved[: len(part)].copy_(part))
            note_progress()
        return target.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    def _is_idle(self) -> bool:
        return not torch.cuda.is_initialized() or (self._stream or torch.cuda.default_stream(self._device)).query()

    def _ask(self, query: Callable[[], bool]) -> bool | None:
        try:
            with self._captures.excluded():
                return query()
        except RuntimeError:  # after an illegal access or an ECC error, every call raises
            return None


def queue_of(device: torch.device, patches: Patches) -> DeviceQueue:
    return CudaQueue(device, patches) if device.type == "cuda" else DeviceQueue()


@mark(DEVICE_QUEUE)
def wait_for_device(event: Event | None) -> None:
    if event is not None:
        event.synchronize()

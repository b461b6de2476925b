"""Ends a rank whose recovery stands still, so that the job goes on from its last checkpoint."""

import faulthandler
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_resilience._util.console import say
from lightning_resilience._util.processes import exit_now
from lightning_resilience._util.progress import reporting_progress
from lightning_resilience.comm import stalls
from lightning_resilience.comm.control_store import ControlStore
from lightning_resilience.comm.waiting import running_time
from lightning_resilience.watch.stack_dumps import stack_of_thread

# In multiples of the time after which a save is given up. A rank whose GIL is held is gone by then, so that another
# speaks for the job. One that merely waits for such a save is not.
_WITHOUT_THE_GIL, _WITHOUT_PROGRESS = 0.8, 1.5
_TIME_BETWEEN_RENEWALS = 0.5


class RecoveryGuard:
    """The watchdog times the recovering thread, and `faulthandler`, which needs no GIL, times the watchdog."""

    def __init__(self, control: ControlStore) -> None:
        self._control = control
        self._lock = threading.Lock()
        self._thread: int | None = None
        self._time_left = self._ticked = self._renewed = 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._note_progress(0.0)
        with self._lock:
            self._thread, self._ticked = threading.get_ident(), time.monotonic()
            self._renew()
        try:
            with reporting_progress(self._note_progress):
                yield
        finally:
            with self._lock:
                self._thread = None
                faulthandler.cancel_dump_traceback_later()

    def tick(self) -> None:
        """On the watchdog's thread."""
        with self._lock:
            if self._thread is None:
                return
            before, self._ticked = self._ticked, time.monotonic()
            self._time_left -= running_time(self._ticked - before, 0.0)
            if self._time_left < 0:
                place = stack_of_thread(self._thread)[-1].with_code()
                say(f"rank {self._control.rank} gives up its recovery, which stands still at {place}")
                exit_now(1)
            if self._ticked - self._renewed > _TIME_BETWEEN_RENEWALS:
                self._renew()

    def _note_progress(self, next_takes: float) -> None:
        self._time_left = _WITHOUT_PROGRESS * stalls.STALL_SECONDS + next_takes

    def _renew(self) -> None:
        self._renewed = self._ticked
        if (control := self._control).store and control.rank == min(filter(control.can_hear, control.node.processes)):
            stalls.report(control, "recovering", stalls.STALL_SECONDS)  # for the agent of a node with no rank left
        faulthandler.dump_traceback_later(_WITHOUT_THE_GIL * stalls.STALL_SECONDS, exit=True, file=2)

"""Ends this rank's process after an incident, within a bound and with the verdict last on the console."""

import faulthandler
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from lightning_resilience._util.processes import trip_exit_switch
from lightning_resilience.comm.control_store import ControlStore, polls
from lightning_resilience.comm.store import StoreLink
from lightning_resilience.launch.launcher import Launcher
from lightning_resilience.launch.result import SHORT_GRACE, AttemptResult

_TIME_TO_LEAVE = 60.0  # Slurm may take 40 s to requeue the job


def exit_now(status: int) -> NoReturn:
    """Skip the interpreter's shutdown, which would wait for a stuck thread or a broken process group."""

    def flush() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()

    flusher = threading.Thread(target=flush, daemon=True)  # the stuck thread may hold the stream's lock
    with suppress(RuntimeError):  # no thread starts during shutdown
        flusher.start()
        flusher.join(1)
    os._exit(status)


class Shutdown:
    declared_here = False

    def __init__(
        self,
        control: ControlStore,
        store: StoreLink | None,
        launcher: Launcher,
        result: AttemptResult,
        responsive: Sequence[int],
    ) -> None:
        self.control, self.result = control, result
        self._store, self._launcher = store, launcher
        self._responsive = responsive
        self._once = threading.Lock()
        self._done = False

    @property
    def speaks(self) -> bool:
        return self.control.rank == self._responsive[0]

    def declare(self) -> None:
        """Tell the other ranks and the launcher that the attempt is over."""
        Shutdown.declared_here = True
        with suppress(OSError):
            self._launcher.report(self.result)
            self.control.put("over", self.result.encode())

    def is_declared(self) -> bool:
        return self.control.get("over") is not None

    def see_others_out(self) -> None:
        """The first responsive rank of each host leaves last, and takes the ranks that can't leave along."""
        with self._once:
            if self._done:
                return
            self._done = True
            node, rank = self.control.node, self.control.rank
            responsive = [peer for peer in self._responsive if peer in node.processes]
            if responsive and rank == responsive[0]:
                if not self._launcher.speaks_last:
                    for _ in polls(SHORT_GRACE + 1):
                        if all(node.processes[peer].state() == "exited" for peer in responsive[1:]):
                            break
                    if self.speaks:
                        self._launcher.say_last_words(self.result, self._store)
                frozen = [peer for peer in node.processes if peer not in responsive and not node.finished(peer)]
                for peer in frozen:
                    trip_exit_switch(node.file("exit-switch", peer))
                    node.release(peer)
            if self._store:
                self._store.close()
            node.release(rank)

    def leave(self) -> NoReturn:
        try:
            faulthandler.dump_traceback_later(_TIME_TO_LEAVE, exit=True, file=2)  # even if the GIL is held
            self.declare()
            self.see_others_out()
        finally:
            exit_now(self.result.incident.exit_status)

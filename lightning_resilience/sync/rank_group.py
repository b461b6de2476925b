"""The ranks that `barrier` and the functions for rank 0 wait for."""

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lightning_resilience.comm.control_store import ControlStore, polls

_TIME_TO_READ = 5.0

_working_alone = ContextVar("working_alone", default=False)


class RankGroup:
    def __init__(self, control: ControlStore, *, watched: bool) -> None:
        self.control = control
        #: Whether a watchdog is there to notice a death.
        self.watched = watched
        #: How many meetings this rank has been through.
        self.meetings = 0
        self._process = os.getpid()

    @property
    def is_own(self) -> bool:
        """False in a DataLoader worker, which inherits the object."""
        return self._process == os.getpid()

    @property
    def node_leader(self) -> int:
        return min(self.control.node.processes)

    def note_done(self) -> None:
        """This rank has read all that it needs of the last meeting."""
        if self.control.store:
            self.control.put(f"done.{self.control.rank}", str(self.meetings).encode())

    def linger(self) -> None:
        """Rank 0's process may host the store, so it stays until the other hosts have read its last message."""
        control = self.control
        if control.rank == 0 and control.store and self.meetings and self.is_own:
            remote = [rank for rank in range(control.world_size) if rank not in control.node.processes]
            for _ in polls(_TIME_TO_READ):
                done = control.collect("done", remote)
                if control.store.lost or all(json.loads(done.get(rank, b"0")) >= self.meetings for rank in remote):
                    return


#: The group of the Trainer call that is being watched.
in_call: RankGroup | None = None
#: Finds the group at other times, given a name for the wait and its limit. Set by the layer that knows the launchers.
find_outside_call: Callable[[str, float], RankGroup | None] | None = None


def current(name: str, seconds: float) -> RankGroup | None:
    """None if there is nobody to wait for."""
    if is_alone():
        return None
    if in_call is None:
        assert find_outside_call is not None
        return find_outside_call(name, seconds)
    return in_call if in_call.control.world_size > 1 else None


def is_alone() -> bool:
    """Whether the running code is code that the other ranks don't run."""
    if _working_alone.get() or (in_call is not None and not in_call.is_own):
        return True
    # By the stack, so that it holds where no callback is watching too.
    callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(code.co_name == "prepare_data" and code.co_filename.endswith("data_connector.py") for code in callers)


@contextmanager
def working_alone() -> Iterator[None]:
    token = _working_alone.set(True)
    try:
        yield
    finally:
        _working_alone.reset(token)

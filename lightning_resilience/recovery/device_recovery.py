"""Before a save on a GPU: closes the gate to the update, and frees a device that is stuck in a collective."""

from collections.abc import Callable

from lightning_resilience._compat.torch_private import collectives_started
from lightning_resilience.comm.control_store import ControlStore
from lightning_resilience.comm.waiting import polls
from lightning_resilience.diagnosis.evidence import Finding
from lightning_resilience.launch.result import SHORT_GRACE
from lightning_resilience.state.gate import UpdateGate
from lightning_resilience.watch import nccl
from lightning_resilience.watch.device_queue import DeviceQueue
from lightning_resilience.watch.stack_dumps import Pause

_TIME_FOR_THE_UPDATE = 2.0
_TIME_BEFORE_ABORT, _TIME_AFTER_ABORT = 0.25, 10.0


class DeviceRecovery:
    """An aborted collective ends with garbage, on this rank and perhaps on its peers. Nothing may go on to use that."""

    def __init__(self, control: ControlStore, gate: UpdateGate, queue: DeviceQueue, pause: Pause) -> None:
        self._control, self._gate, self._queue, self._pause = control, gate, queue, pause

    def make_idle(self, finding: Finding, has_stopped: Callable[[], bool], patience: float) -> None:
        """Every responsive rank calls this within `patience`. `has_stopped` says if training has raised or ended."""
        control, gate, queue = self._control, self._gate, self._queue
        for _ in polls(_TIME_FOR_THE_UPDATE):
            if gate.settle() or not queue.is_readable():
                break
        if not queue.runs_behind or control.world_size == 1:
            return
        # A hook that an abort releases could log the garbage, or write it into a checkpoint of its own.
        with gate.closing_gate():
            self._pause.begin()
        control.put(f"gate-closed.{control.rank}", b"1")
        control.agree("gates-closed", lambda: self._await_gates(finding, patience), patience + 3)

        def becomes_idle(seconds: float) -> bool:
            return any((self._pause.is_in_effect or has_stopped()) and not queue.is_busy() for _ in polls(seconds))

        if self._abort_may_help(finding) and not becomes_idle(self._time_before_abort(finding)):
            control.put_once("aborted", b"1")
            nccl.abort()
            for _ in polls(_TIME_AFTER_ABORT):
                if not queue.is_busy():
                    break
        gate.after_abort = self.was_aborted()

    def was_aborted(self) -> bool:
        """On any rank."""
        return self._control.get("aborted") is not None

    def free_for_teardown(self) -> None:
        """Lightning's teardown moves the model to the host, and would wait for the device."""
        if self._queue.is_busy() and not self._gate.after_abort:
            nccl.abort()

    def _await_gates(self, finding: Finding, patience: float) -> bytes:
        self._control.await_all("gate-closed", finding.responsive, patience)
        return b"1"

    def _abort_may_help(self, finding: Finding) -> bool:
        """An abort waits for the rank's own kernel, and holds up copies meanwhile. In a first step it may crash."""
        incident = finding.incident
        return self._gate.has_updated and not (incident.kind == "hang" and self._control.rank in incident.culprit_ranks)

    def _time_before_abort(self, finding: Finding) -> float:
        """A script that handles an error needs its process groups, so a device that is only slow gets its time."""
        may_go_on = finding.incident.kind == "exception" and collectives_started() <= finding.collectives
        return SHORT_GRACE if may_go_on else _TIME_BEFORE_ABORT

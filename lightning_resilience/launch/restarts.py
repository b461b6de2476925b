"""Decides whether a failed job is restarted."""

from typing import NamedTuple

from lightning_resilience.diagnosis.incident import Incident


class Failure(NamedTuple):
    incident: Incident
    #: Which Trainer call of the script it was, and the step that a restart would resume from.
    progress: tuple[int, int]

    def hopeless_after(self, earlier: "Failure | None") -> str | None:
        """Why no number of restarts would help, if none would."""
        if not self.incident.restart_may_help:
            return "Giving up: a restart would meet the same error."
        if earlier is not None and self.progress <= earlier.progress and self.incident.repeats(earlier.incident):
            return "Giving up: the same error came twice at the same place, with no finished step between."
        return None


class RestartPolicy:
    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._restarts = 0
        self._furthest = (-1, -1)
        self._last: Failure | None = None

    def decide(self, failure: Failure) -> tuple[bool, str]:
        """Whether to restart, and the sentence that says so."""
        earlier, self._last = self._last, failure
        if reason := failure.hopeless_after(earlier):
            return False, reason
        if failure.progress > self._furthest:
            self._furthest, self._restarts = failure.progress, 0
        if self._restarts >= self._max_restarts:
            restarts = "1 restart" if self._restarts == 1 else f"{self._restarts} restarts"
            return False, f"Giving up after {restarts} that made no progress."
        self._restarts += 1
        return True, f"Restarting ({self._restarts} of {self._max_restarts})."

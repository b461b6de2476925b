"""Measures how long a rank has made no progress, on the observer's own clock."""

from dataclasses import dataclass

from lightning_resilience.comm.heartbeat import Heartbeat


@dataclass
class Stopwatch:
    """One rank's times."""

    #: A rank whose watchdog has not beaten for this long counts as silent.
    silence: float = 0.5
    heartbeat: Heartbeat | None = None
    #: The time in the current phase, and the part of it that was not spent waiting for other ranks.
    elapsed: float = 0.0
    own_time: float = 0.0
    since_beat: float = 0.0

    def advance(self, heartbeat: Heartbeat, seconds: float) -> None:
        """Count the `seconds` since the last look."""
        last, self.heartbeat = self.heartbeat, heartbeat
        position, pulse = heartbeat
        self.since_beat = self.since_beat + seconds if last and last.pulse.beat == pulse.beat else 0.0
        if last is None or last.position.progress != position.progress or pulse.debugging or position.finished:
            self.elapsed = self.own_time = 0.0
            return
        self.elapsed += seconds
        if self.silent or not (pulse.waiting and pulse.progress == position.progress):
            self.own_time += seconds

    @property
    def silent(self) -> bool:
        return self.since_beat > self.silence

    @property
    def overdue(self) -> bool:
        """Past the deadline, perhaps only through waiting for others."""
        return self.heartbeat is not None and self.elapsed > self.heartbeat.position.limit

    @property
    def hung(self) -> bool:
        return self.heartbeat is not None and self.own_time > self.heartbeat.position.limit

    @property
    def soft_timeout(self) -> int:
        """How many of the two thresholds for a warning the rank has passed."""
        if self.heartbeat is None:
            return 0
        position = self.heartbeat.position
        return (self.own_time > position.risk) + (self.own_time > position.warning)

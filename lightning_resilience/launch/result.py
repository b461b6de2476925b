"""What a failed attempt leaves behind for whoever supervises it."""

import json
from typing import NamedTuple

from lightning_resilience.diagnosis.incident import Incident
from lightning_resilience.launch.restarts import Failure

#: How long the user's `except`, `finally` and exit handlers get: when other ranks are stuck, and when none is.
SHORT_GRACE, LONG_GRACE = 5.0, 30.0


class AttemptResult(NamedTuple):
    """The incident, and what was saved."""

    incident: Incident
    call: int
    run_folder: str
    saved_step: int | None
    #: The sentence on what was saved.
    saved: str
    #: Whether the verdict is on the console yet.
    announced: bool = True
    grace: float = SHORT_GRACE

    @property
    def failure(self) -> Failure:
        return Failure(self.incident, self.call, self.run_folder, self.saved_step or 0)

    def last_words(self, decision: str) -> list[str]:
        return self.incident.last_words(f"{self.saved} {decision}".strip())

    def unannounced(self) -> list[str]:
        """What the console lacks before a restart."""
        return [] if self.announced else [*self.incident.headline(), self.saved]

    def encode(self) -> bytes:
        return json.dumps([self.incident.encode().decode(), *self[1:]]).encode()

    @classmethod
    def decode(cls, data: bytes) -> "AttemptResult":
        incident, *rest = json.loads(data)
        return cls(Incident.decode(incident), *rest)

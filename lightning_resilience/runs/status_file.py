"""The file in which a Trainer call says how its ranks are doing. The command line reads it, so it needs no torch."""

from typing import TypedDict

FORMAT = 1


class RankStatus(TypedDict):
    """Times are Unix times, or seconds."""

    rank: int
    host: str
    phase: str
    step: int
    heartbeat: float
    deadline: float | None
    step_seconds: dict[str, float] | None
    own_seconds: dict[str, float] | None


class CallStatus(TypedDict):
    """The whole file. Its phases are rank 0's."""

    format: int
    began: float
    time: float
    interval: float
    ended: bool
    deadlines: dict[str, float]
    ranks: list[RankStatus]
    phases: list[tuple[float, str]]
    spent: dict[str, float]
    checkpoints: list[tuple[float, int]]

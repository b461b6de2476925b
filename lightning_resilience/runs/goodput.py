"""What a run's failures have cost it."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from lightning_resilience.diagnosis.incident import Incident


class Attempt(NamedTuple):
    """An entry of the run's record, made when training begins or goes on."""

    began: float
    step: int
    #: The steps that the attempt before it had finished and this one does again.
    steps_lost: int = 0
    #: The run's seconds until then: all of them, and those whose work was kept.
    wall: float = 0.0
    useful: float = 0.0


def next_attempt(
    last: Attempt,
    new: Attempt,
    incidents: Sequence[Incident],
    last_renewal: tuple[float, int] | None,
    job_began: float | None,
) -> Attempt:
    """`job_began` is None for a restart. The time between two jobs is nobody's loss."""
    signs = [(last.began + new.useful - last.useful, new.step)]
    signs += [(found.time, max([found.step, *(rank["step"] for rank in found.ranks)])) for found in incidents]
    signs += [last_renewal] if last_renewal else []
    seen, reached = map(
        max, zip(*(sign for sign in signs if sign[0] >= last.began), (last.began, new.step), strict=True)
    )
    seconds = new.began - last.began if job_began is None else seen - last.began + new.began - job_began
    return new._replace(steps_lost=reached - new.step, wall=max(last.wall + seconds, new.useful))


class Figures(TypedDict):
    """Goodput is useful time over wall time."""

    restarts: int
    steps_lost: int
    seconds_lost: float
    goodput: float | None


def figures(attempts: Sequence[Attempt], now: float) -> Figures:
    if not attempts:
        return {"restarts": 0, "steps_lost": 0, "seconds_lost": 0.0, "goodput": None}
    current = attempts[-1]
    since = max(now - current.began, 1e-9)
    return {
        "restarts": len(attempts) - 1,
        "steps_lost": sum(attempt.steps_lost for attempt in attempts),
        "seconds_lost": current.wall - current.useful,
        "goodput": (current.useful + since) / (current.wall + since),
    }

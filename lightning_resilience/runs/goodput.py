"""What a run's failures have cost it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric

from lightning_resilience.diagnosis.incident import Incident
from lightning_resilience.runs.lease import LeaseHolder


class Goodput(Metric):
    """Useful time over wall time."""

    full_state_update = False
    higher_is_better = True
    useful: torch.Tensor
    wall: torch.Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name in ("useful", "wall"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, useful_seconds: float, wall_seconds: float) -> None:
        self.useful += useful_seconds
        self.wall += wall_seconds

    def compute(self) -> torch.Tensor:
        return (self.useful / self.wall).nan_to_num(1.0)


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
    holder: LeaseHolder | None,
    job_began: float | None,
) -> Attempt:
    """`job_began` is None for a restart. The time between two jobs is nobody's loss."""
    signs = [(last.began + new.useful - last.useful, new.step)]
    signs += [(found.time, max(rank["step"] for rank in [vars(found), *found.ranks])) for found in incidents]
    signs += [(holder.time, holder.step)] if holder else []
    seen, reached = map(
        max, zip(*(sign for sign in signs if sign[0] >= last.began), (last.began, new.step), strict=True)
    )
    seconds = new.began - last.began if job_began is None else seen - last.began + new.began - job_began
    return new._replace(steps_lost=reached - new.step, wall=max(last.wall + seconds, new.useful))


def figures(attempts: Sequence[Attempt], now: float) -> dict[str, float]:
    current = attempts[-1]
    goodput = Goodput(sync_on_compute=False)
    goodput.update(current.useful, current.wall)
    goodput.update(now - current.began, now - current.began)
    return {
        "restarts": len(attempts) - 1,
        "steps_lost": sum(attempt.steps_lost for attempt in attempts),
        "seconds_lost": current.wall - current.useful,
        "goodput": goodput.compute().item(),
    }

"""The deadlines that a user can choose."""

from dataclasses import dataclass, fields
from datetime import timedelta
from numbers import Real

Duration = float | timedelta

LONGEST = timedelta(days=365).total_seconds()


def to_seconds(duration: object, name: str) -> float:
    """Check a user's duration, which `name` stands for in the error."""
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, Real) and not isinstance(duration, bool):
        seconds = float(duration)
    else:
        raise TypeError(f"{name} must be a number of seconds or a timedelta, not {duration!r}.")
    if not 0 < seconds <= LONGEST:
        raise ValueError(f"{name} must be above 0 and at most 365 days, not {duration!r}.")
    return seconds


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """How long a rank may stay in each phase, in seconds or as a `timedelta`.

    A value that you give is exact. One that you leave out has a default, which grows each time that it fires.

    Args:
        startup: Waiting for all ranks to reach the Trainer call.
        setup: The `setup` hooks, building the model and the optimizers, loading a checkpoint.
        first_step: The first training step and the first evaluation step, and each loader's first batch.
        train_step: Any other training batch, with its loading and its hooks.
        eval_step: Any other validation, test or prediction batch.
        epoch_end: The hooks at the start and the end of an epoch or an evaluation.
        checkpoint: Writing a checkpoint.
        rank_zero: `prepare_data`.
        teardown: The hooks after the last epoch, and closing the loggers.
    """

    startup: Duration | None = None
    setup: Duration | None = None
    first_step: Duration | None = None
    train_step: Duration | None = None
    eval_step: Duration | None = None
    epoch_end: Duration | None = None
    checkpoint: Duration | None = None
    rank_zero: Duration | None = None
    teardown: Duration | None = None

    def __post_init__(self) -> None:
        given_seconds(self)


def given_seconds(timeouts: Timeouts) -> dict[str, float]:
    values = {field.name: getattr(timeouts, field.name) for field in fields(timeouts)}
    return {name: to_seconds(value, f"Timeouts({name}=...)") for name, value in values.items() if value is not None}


def check_timeouts(timeouts: object) -> Timeouts:
    if timeouts is None:
        return Timeouts()
    if not isinstance(timeouts, Timeouts):
        raise TypeError(f"timeouts must be a Timeouts, such as Timeouts(train_step=300), not {timeouts!r}.")
    return timeouts


def merge(of_strategy: Timeouts, of_callback: Timeouts) -> Timeouts:
    first, second = given_seconds(of_strategy), given_seconds(of_callback)
    conflicts = [
        f"{name} is {seconds:g} s in the strategy and {second[name]:g} s in the callback"
        for name, seconds in first.items()
        if second.get(name, seconds) != seconds
    ]
    if conflicts:
        raise ValueError(f"The timeouts disagree: {'; '.join(conflicts)}. Give each in one place.")
    return Timeouts(**(first | second))

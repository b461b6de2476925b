"""Lets long work show that it moves, so that whoever waits for it can tell slow from stuck."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

from lightning_resilience._util.patches import setting

#: Takes the seconds that the next piece of work may need beyond the usual.
Listener = Callable[[float], None]

_listener: ContextVar[Listener] = ContextVar("progress", default=lambda _: None)


def note_progress(next_takes: float = 0.0) -> None:
    _listener.get()(next_takes)


def progress_listener() -> Listener:
    """For work that this thread hands to another."""
    return _listener.get()


#: For what this thread does inside.
reporting_progress = partial(setting, _listener)

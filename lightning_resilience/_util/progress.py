"""Lets long work show that it moves, so that whoever waits for it can tell slow from stuck."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

#: Takes the seconds that the next piece of work may need beyond the usual.
Listener = Callable[[float], None]

_listener: ContextVar[Listener] = ContextVar("progress", default=lambda _: None)


def note_progress(next_takes: float = 0.0) -> None:
    _listener.get()(next_takes)


def progress_listener() -> Listener:
    """For work that this thread hands to another."""
    return _listener.get()


@contextmanager
def reporting_progress(listener: Listener) -> Iterator[None]:
    """For what this thread does inside."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)

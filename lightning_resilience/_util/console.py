"""The one way in which this package writes to the console, and to its log."""

import logging
import re
import sys
from collections.abc import Iterable
from contextlib import suppress

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MOST_RANGES = 6
_LOGGER = logging.getLogger("lightning_resilience")
# The first form is a password with a slash in it, which a port and a path must not be taken for.
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s:]{1,256}:(?!\d+/)[^\s?]{1,2048}|[^/\s]{1,2048})@")
_QUERY = re.compile(r"""(?<=[\w/])\?(?=[\w%.~*-]{1,256}=)[^\s"]*|(?<=://)([^\s'"?]{0,2048})\?[^\s"]+""")
_CLOSING_PUNCTUATION = "'),]>"


def _hide_query(match: re.Match[str]) -> str:
    return f"{match[1] or ''}?***{match[0][len(match[0].rstrip(_CLOSING_PUNCTUATION)) :]}"


def redact(text: str) -> str:
    return _QUERY.sub(_hide_query, _USER_INFO.sub("***@", text))


def printable(text: str) -> str:
    """An exception's text is the user's data: it must not be able to drive the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], redact(text))


def trace(message: str, *values: object) -> None:
    """Log a decision."""
    if _LOGGER.isEnabledFor(logging.DEBUG):
        _LOGGER.debug(printable(message % values), stacklevel=2)


def say(*messages: str) -> None:
    """Print each line behind our prefix, in one write so that other ranks can't cut in."""
    text = printable("\n".join(messages))
    _LOGGER.debug(text, stacklevel=2)
    with suppress(OSError, ValueError):  # a closed console must not stop a save
        clear_progress_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
        sys.stderr.write(clear_progress_bar + "".join(f"[resilience] {line}\n" for line in text.split("\n")))
        sys.stderr.flush()


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 3" or "ranks 0-2, 5", short for any world size."""
    ordered = sorted(ranks)
    ranges: list[list[int]] = []
    for rank in ordered:
        if ranges and ranges[-1][-1] == rank - 1:
            ranges[-1].append(rank)
        else:
            ranges.append([rank])
    named = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in ranges[:_MOST_RANGES]]
    unnamed = sum(map(len, ranges[_MOST_RANGES:]))
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(named) + (f" and {unnamed} more" if unnamed else "")

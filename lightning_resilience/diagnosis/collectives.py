"""What a rank has asked of the others, as plain data."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

#: Why a collective ran, as far as its stack tells. Empty for those of Lightning, DDP and this package.
Cause = Literal["", "call", "metric", "all_gather", "save", "reading", "key", "monitor", "layer", "no gradients"]
#: Stands for a count that is not known. No rank can be proved to lag behind it.
UNCOUNTED = 2**62
# Every rank must pass these the same number of bytes.
_OF_EQUAL_SIZE = ("all_reduce", "broadcast", "all_gather", "_all_gather_base", "all_gather_single")


class Operation(NamedTuple):
    """One collective, `send` or `recv`."""

    #: A process group, or one direction between two ranks. Its members number their operations alike.
    group: str
    number: int
    name: str
    #: Such as "[3, 4] float32".
    sizes: str = ""
    bytes: int | None = None

    def conflicts_with(self, other: "Operation") -> bool:
        names = {self.name, other.name}
        if names == {"send", "recv"} or any("coalesced" in name for name in names):
            return False
        sizes = {self.bytes, other.bytes}
        return len(names) > 1 or (self.name in _OF_EQUAL_SIZE and len(sizes - {None}) > 1)

    def __str__(self) -> str:
        return f"{self.name} of {self.sizes}" if self.sizes else self.name


class Site(NamedTuple):
    """Where a collective was called."""

    step: int
    cause: Cause = ""
    #: The logged key or the monitored value that it concerns.
    topic: str = ""
    #: The user's innermost lines, as "file:line in function: code".
    lines: tuple[str, ...] = ()
    #: A checksum of the whole stack, which tells Lightning's own calls apart.
    path: int = 0
    #: Whether one of the lines is under an `if` about the rank.
    guarded: bool = False


class Call(NamedTuple):
    """An entry of a rank's collective log."""

    operation: Operation
    site: Site

    @classmethod
    def decode(cls, fields: Sequence[Any]) -> "Call":
        operation, (step, cause, topic, lines, *rest) = fields
        return cls(Operation(*operation), Site(step, cause, topic, tuple(lines), *rest))


class WaitState(NamedTuple):
    """A rank's collectives at one moment."""

    #: Whether it can't go on before one of `pending` ends.
    blocked: bool
    pending: Sequence[Operation]
    #: The latest operations, ended or not.
    recent: Sequence[Operation]
    #: How many it has begun in each group. A group that is not listed counts as 0.
    begun: dict[str, int]
    #: The ranks of the groups in `pending`. A group that is not listed has all ranks.
    members: dict[str, list[int]]

    @classmethod
    def decode(cls, fields: Sequence[Any]) -> "WaitState":
        blocked, pending, recent, begun, members = fields
        return cls(blocked, [Operation(*o) for o in pending], [Operation(*o) for o in recent], begun, members)

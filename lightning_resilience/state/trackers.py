"""Follows a value from the start of training, and describes what has become of it as plain data.

A description is `UNCHANGED`, an atom, or a tuple that begins with its kind. `restorer.py` reads them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from io import IOBase
from typing import Any

import torch

from lightning_resilience._util.serialization import ATOMS, SMALL_TENSOR_BYTES, fingerprints
from lightning_resilience.state import values
from lightning_resilience.state.guards import Guards
from lightning_resilience.state.journal import Journal, Journals, NotRecorded, Reference
from lightning_resilience.state.object_graph import ObjectGraph, Path, is_lightnings

UNCHANGED = ()
_MOST_PROBED_BYTES = 16 * 2**20


@dataclass
class Walk:
    """One pass over the objects."""

    graph: ObjectGraph
    #: None to describe large values in place.
    journals: Journals | None
    number: int = 0
    #: What is new counts as set up by the script, which a resume will do again.
    is_baseline: bool = False
    #: The same, but only for loaders and what is large.
    builds_loaders: bool = False
    #: For a probe, which reads all contents, also on the device.
    wait_for_device: Callable[[], None] | None = None
    #: A step's own, after a probe has looked at all that the set-up has left.
    is_routine: bool = False
    left_out: list[Path] = field(default_factory=list)
    #: The bytes that went to each value's journal.
    copied: dict[Path, int] = field(default_factory=dict)
    ancestors: set[int] = field(default_factory=set)


class Tracker:
    """Follows what can't be saved, by its identity. Once changed, a value stays so, since a hook may set it back."""

    #: Whether the value can change while it stays the same object.
    is_mutable = False

    def __init__(self, value: Any, walk: Walk, earlier: "Tracker | None") -> None:
        self.value, self.since = value, walk.number
        self.is_changed = self.is_replaced = not walk.is_baseline

    def fits(self, value: Any) -> bool:
        """Whether this tracker can go on with that value."""
        return value is self.value

    def describe(self, value: Any, walk: Walk, path: Path) -> Any:
        has_a_place = isinstance(value, Iterator) and not (isinstance(value, IOBase) or is_lightnings(type(value)))
        if not (self.is_changed or has_a_place):
            return UNCHANGED
        return "unsavable", None if has_a_place else label_of(value), self.since

    def guards(self, walk: Walk) -> Guards | None:
        """After a walk: under what its description stays as it was. None if each walk has to look."""
        return None if self.is_mutable else Guards()

    def _take(self, value: Any) -> None:
        if value is not self.value:
            self.value, self.is_changed, self.is_replaced = value, True, True


def label_of(value: object) -> str:
    return str(getattr(value, "__qualname__", "") if callable(value) else "") or type(value).__qualname__


class Constant(Tracker):
    """A number, a text or the like."""

    def __init__(self, value: Any, walk: Walk, earlier: Tracker | None) -> None:
        super().__init__(value, walk, earlier)
        # Set once, as a flag is that guards a lazy set-up.
        was_unset = earlier is None or earlier.value is None
        is_first = earlier is None or not earlier.is_changed
        self.is_flag = is_first and (type(value) is bool or (was_unset and type(value) in (int, str)))
        self.packed = ("constant", values.pack_constant(value)) if type(value) not in ATOMS else value

    def fits(self, value: Any) -> bool:
        return value is self.value or (
            type(value) is type(self.value) and values.is_constant(value) and value == self.value
        )

    def describe(self, value: Any, walk: Walk, path: Path) -> Any:
        if not self.is_changed:
            return UNCHANGED
        return ("flag", value, self.since) if self.is_flag else self.packed


class Known(Tracker):
    """An object that Lightning makes or saves."""

    def describe(self, value: Any, walk: Walk, path: Path) -> Any:
        return ("known", walk.graph.known_name(value)) if self.is_changed else UNCHANGED


class Alias(Tracker):
    """An object that is followed at its home."""

    is_mutable = True  # it may lose that home

    def describe(self, value: Any, walk: Walk, path: Path) -> Any:
        return ("alias", values.pack_constant(walk.graph.homes[id(value)])) if self.is_changed else UNCHANGED

    def guards(self, walk: Walk) -> Guards:
        return Guards(homes=[walk.graph.homes[id(self.value)]], aliases=[self.value])


class Generator(Tracker):
    """Of random numbers."""

    is_mutable = True

    def __init__(self, value: Any, walk: Walk, earlier: Tracker | None) -> None:
        super().__init__(value, walk, earlier)
        self._first = values.pack_generator(value)

    def describe(self, value: Any, walk: Walk, path: Path) -> Any:
        state = values.pack_generator(value)
        self.is_changed = self.is_changed or state != self._first
        return ("generator", *state) if self.is_changed else UNCHANGED


class Trial(Tracker):
    """Optuna's. A study in memory begins empty after a restart, and prunes by the reports of earlier trials."""

    is_mutable = True

    def describe(self, value: Any, walk: Walk, path: Path) -> Any:
        reports = getattr(getattr(value, "_cached_frozen_trial", None), "intermediate_values", None)
        return ("trial", [(int(step), float(report)) for step, report in reports.items()]) if reports else UNCHANGED


class Array(Tracker):
    """A tensor or a NumPy array. A large one is copied only when it has changed."""

    is_mutable = True

    def __init__(self, value: Any, walk: Walk, earlier: Tracker | None) -> None:
        super().__init__(value, walk, earlier)
        self._mark = values.mark_of(value)
        self._probed: tuple[object, int] | None = None
        self._packed: Any = None
        self._journal: Journal | None = None
        #: Whether it was seen to change in place, and whether in a way that its mark does not show.
        self.is_mutated = self.changes_unseen = False

    def fits(self, value: Any) -> bool:
        return True

    def describe(self, value: Any, walk: Walk, path: Path) -> Any:
        before, self._mark = self._mark, values.mark_of(value)
        is_same_memory = value is self.value or (torch.is_tensor(value) and self._mark[:2] == before[:2])  # type: ignore[index]
        if walk.wait_for_device and value.nbytes <= _MOST_PROBED_BYTES:
            self._probe(value, walk.wait_for_device)
        if not is_same_memory or self._mark != before or self.changes_unseen:
            self.is_changed, self._packed, self._journal = True, None, None
            self.is_mutated, self.is_replaced = (
                self.is_mutated or is_same_memory,
                self.is_replaced or not is_same_memory,
            )
        self.value = value
        if not self.is_changed:
            return UNCHANGED
        if walk.journals is None or value.nbytes <= SMALL_TENSOR_BYTES:
            if self._packed is None or not getattr(value, "is_cpu", True):
                self._packed = values.pack_array(value)
            return "array", self.is_replaced, self._packed
        return "large array", self.is_replaced, self._keep(value, walk.journals, walk, path)

    def guards(self, walk: Walk) -> Guards | None:
        check = None if self.is_changed else values.check_for(self.value)
        return Guards(checks=[check]) if check and values.mark_of(self.value) == self._mark else None

    def _keep(self, value: Any, journals: Journals, walk: Walk, path: Path) -> Reference | None:
        if (when := journals.admit(value.nbytes)) is None:
            walk.left_out.append(path)
            return None
        if self._journal is None or self._journal.is_lost:
            self._journal, entry = Journal(), partial(self._pack_if_unchanged, value, self._mark)
            if when == "later" and self.is_mutated:  # the next step will change it before a save could read it
                entry = partial(values.pack_array, value.detach().clone() if torch.is_tensor(value) else value.copy())
            self._journal.append(values.pack_array(value) if when == "now" else entry, value.nbytes)
            walk.copied[path] = value.nbytes * (when == "now")
        return journals.note(self._journal, 1)

    @staticmethod
    def _pack_if_unchanged(value: Any, mark: object) -> Any:
        if values.mark_of(value) != mark:
            raise NotRecorded
        return values.pack_array(value)

    def _probe(self, value: Any, wait_for_device: Callable[[], None]) -> None:
        if getattr(value, "is_cpu", True):
            checksum = values.host_checksum(value, _MOST_PROBED_BYTES)
        else:
            wait_for_device()
            checksum = fingerprints([("", value)])[""]
        if self._probed and self._probed[1] != checksum and self._probed[0] == self._mark:
            self.changes_unseen = True
        self._probed = self._mark, checksum


class Bulk(Tracker):
    """Weights that their owner saves itself, for one rank. A sample tells whether that will do for this one."""

    is_mutable = True

    def fits(self, value: Any) -> bool:
        return type(value) is type(self.value)

    def describe(self, value: Any, walk: Walk, path: Path) -> Any:
        self.value, sample = value, sample_of_bulk(value)
        return UNCHANGED if sample is None or walk.is_baseline else ("sample", sample)


def sample_of_bulk(value: Any) -> Any:
    array = next(values.arrays_in(value), None)
    return None if array is None else values.pack_array(values.sample_of(array, 64))[1]

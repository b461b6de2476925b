"""The trackers of values that have parts, and the choice of a tracker for each part."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from operator import is_
from typing import Any

import numpy as np
from torch import nn

from lightning_resilience._util.serialization import ATOMS, SMALL_TENSOR_BYTES
from lightning_resilience.state import values
from lightning_resilience.state.columns import Column, are_same, columns_of
from lightning_resilience.state.guards import Guards
from lightning_resilience.state.journal import Journal, Journals, Reference
from lightning_resilience.state.loader_states import is_stateful
from lightning_resilience.state.model_state import CAP_BYTES
from lightning_resilience.state.object_graph import (
    ABSENT,
    STATE_DICT,
    Path,
    worth_following,
)
from lightning_resilience.state.trackers import (
    UNCHANGED,
    Alias,
    Array,
    Bulk,
    Constant,
    Generator,
    Known,
    Tracker,
    Trial,
    Walk,
    label_of,
)

_DEEPEST = 12
# A container has a tracker for each item while it is this short, or no longer than it was when first seen.
_SHORT, _SHORT_AT_FIRST = 32, 512


class Shortcut:
    """Stands for a walk over some parts, as long as its guards hold. Only the busy ones must then be looked at."""

    def __init__(
        self, trackers: Mapping[Any, Tracker | None], found: Mapping[Any, Any], restless: Collection[Any], walk: Walk
    ) -> None:
        """`found` has the descriptions of those that have changed. The `restless` would only break their guards."""
        self.guards, self.busy = Guards(), list[Any]()
        for key, tracker in trackers.items():
            if key in restless or tracker is None or (guards := tracker.guards(walk)) is None:
                self.busy.append(key)
            else:
                self.guards.extend(guards)
        busy = set(self.busy)
        #: In the order of a whole walk.
        self.kept = {key: UNCHANGED if key in busy else found[key] for key in trackers if key in busy or key in found}

    def complete(self, of_the_busy: dict[Any, Any]) -> dict[Any, Any]:
        return {key: found for key, found in (self.kept | of_the_busy).items() if found is not UNCHANGED}


class _Parts(Tracker):
    """A value with a tracker for each of its parts."""

    is_mutable = True

    def __init__(self, value: Any, walk: Walk, earlier: Tracker | None) -> None:
        super().__init__(value, walk, earlier)
        self.trackers: dict[Any, Tracker] = {}

    def _follow(self, parts: dict[Any, Any], walk: Walk, path: Path) -> dict[Any, Any]:
        """The descriptions of those that have changed."""
        found, trackers = {}, self.trackers
        walk.ancestors.add(own := id(self.value))
        try:
            for key, part in parts.items():
                trackers[key], description = follow(trackers.get(key), part, walk, (*path, key))
                if description is not UNCHANGED:
                    found[key] = description
        finally:
            walk.ancestors.discard(own)
        return found


class _Container(_Parts):
    """A short one."""

    def __init__(self, value: Any, walk: Walk, earlier: Tracker | None) -> None:
        super().__init__(value, walk, earlier)
        self._longest = max(len(value), _SHORT)
        self._items: list[Any] = []
        self._is_flat = False

    def fits(self, value: Any) -> bool:
        return type(value) is type(self.value) and len(value) <= self._longest

    def describe(self, value: Any, walk: Walk, path: Path) -> Any:
        if walk.journals is None and not isinstance(value, dict) and set(map(type, value)) <= ATOMS:
            return "atoms", True, values.describe_container(value), list(value)
        self._take(value if STATE_DICT not in path else self.value)  # each call makes a new one
        parts = dict(dict.items(value) if isinstance(value, dict) else enumerate(value))
        items = [*parts, *parts.values()] if isinstance(value, dict) else list(value)
        if self._is_flat and not self.is_changed and are_same(items, self._items):
            return UNCHANGED
        if self.since != walk.number and list(parts) != list(self.trackers):
            self.is_changed, self.trackers = True, {key: self.trackers[key] for key in parts if key in self.trackers}
        found = self._follow(parts, walk, path)
        self._items, self._is_flat = items, not any(tracker.is_mutable for tracker in self.trackers.values())
        self.is_changed = self.is_changed or bool(found)
        if not self.is_changed:
            return UNCHANGED
        # With every constant, since a hook that runs again may have emptied it.
        described = [
            (values.pack_constant(key), tracker.packed if isinstance(tracker, Constant) else found.get(key, UNCHANGED))
            for key, tracker in self.trackers.items()
        ]
        return "container", self.is_replaced, values.describe_container(value), described

    def guards(self, walk: Walk) -> Guards | None:
        shortcut = Shortcut(self.trackers, {}, (), walk)
        shortcut.guards.extend(Guards.of_container(self.value, self._items))
        return None if shortcut.busy else shortcut.guards


class Object(_Parts):
    """One that is no more than its attributes."""

    def __init__(self, value: Any, walk: Walk, earlier: Tracker | None) -> None:
        super().__init__(value, walk, earlier)
        self._removed: set[str] = set()
        # How many attributes it had at the last listing, and those of them that were as the set-up left them.
        self._length, self._steady = -1, dict[str, Any]()
        # The attributes that may have something to describe.
        self._watched: list[str] = []
        self._shortcut = Shortcut({}, {}, (), walk)
        # Whether a step has had to make new guards. Its owners would have to do the same in each step.
        self._is_restless = False

    def fits(self, value: Any) -> bool:
        return type(value) is type(self.value)

    def describe(self, value: Any, walk: Walk, path: Path) -> Any:
        if value is not self.value:
            self.trackers, self._length = {}, -1
            self._take(value)
        if not self._is_as_listed(table := values.attributes_of(value)):
            found = self._list_anew(len(table), walk, path)
        elif walk.is_routine and (shortcut := self._shortcut).guards.hold(walk.graph):
            found = shortcut.complete(self._follow({name: table[name] for name in shortcut.busy}, walk, path))
        else:
            self._guard(found := self._follow({name: table[name] for name in self._watched}, walk, path), walk)
        if len(path) == 1 and path[0] in walk.graph.stateful_roots and not walk.is_baseline:
            found |= self._follow(_state_dict_of(value), walk, path)
        if not (found or self._removed or self.is_changed):
            return UNCHANGED
        return "object", self.is_replaced, values.name_of(type(value)), found, sorted(self._removed)

    def guards(self, walk: Walk) -> Guards | None:
        if self._shortcut.busy or self._is_restless:
            return None
        if self._has_one_table():
            guards = Guards.of_object(self.value, self._length, self._steady)
        else:
            guards = Guards(checks=[lambda: self._is_as_listed(values.attributes_of(self.value))])
        guards.extend(self._shortcut.guards)
        return guards

    def _has_one_table(self) -> bool:
        return values.attributes_of(self.value) is getattr(self.value, "__dict__", None)

    def _is_as_listed(self, table: dict[str, Any]) -> bool:
        now = map(table.get, self._steady, itertools.repeat(ABSENT))
        has_all = len(table) == self._length and all(map(table.__contains__, self._watched))
        return has_all and all(map(is_, now, self._steady.values()))

    def _list_anew(self, length: int, walk: Walk, path: Path) -> dict[str, Any]:
        parts = worth_following(self.value, candidates := walk.graph.candidates(self.value, path))
        self._removed = (self._removed | self.trackers.keys()) - parts.keys() - {STATE_DICT}
        for name in self._removed:
            self.trackers.pop(name, None)
        found = self._follow(parts, walk, path)
        self._watched = [name for name in parts if name in found or self.trackers[name].is_mutable]
        self._length, self._steady = length, {name: part for name, part in candidates.items() if name not in found}
        self._guard(found, walk)
        return found

    def _guard(self, found: dict[str, Any], walk: Walk) -> None:
        """What a set-up or an epoch's hooks have changed may well stay as it is. What a step has changed won't."""
        watched = {name: self.trackers[name] for name in self._watched}
        unsteady = watched.keys() - self._steady.keys()
        may_rest = not walk.is_routine and self._has_one_table()
        self._shortcut = Shortcut(watched, found, () if may_rest else found.keys() | unsteady, walk)
        if resting := {name: vars(self.value)[name] for name in unsteady.difference(self._shortcut.busy)}:
            self._shortcut.guards.extend(Guards.of_object(self.value, self._length, resting))
        self._is_restless = walk.is_routine


class _Stateful(_Parts):
    """A library's object with a `state_dict`, such as a scheduler or a module that is no part of the model."""

    def describe(self, value: Any, walk: Walk, path: Path) -> Any:
        found = self._follow(_state_dict_of(value), walk, path)
        return ("stateful", label_of(value), found[STATE_DICT], self.since) if found else UNCHANGED


def _state_dict_of(owner: Any) -> dict[str, Any]:
    try:
        return {STATE_DICT: owner.state_dict()}
    except Exception:  # it may not be ready before the first step, or may need other ranks
        return {}


class _LongContainer(Tracker):
    """Its journal gets only the items that are new, so a list of step outputs costs the same in each step."""

    is_mutable = True

    def __init__(self, value: Any, walk: Walk, earlier: Tracker | None) -> None:
        super().__init__(value, walk, earlier)
        self._columns = [Column(items) for items in columns_of(value)]
        self._journal: Journal | None = None
        self._item_count = 0

    def fits(self, value: Any) -> bool:
        return type(value) is type(self.value)

    def describe(self, value: Any, walk: Walk, path: Path) -> Any:
        assert walk.journals is not None
        self._take(value if STATE_DICT not in path else self.value)
        is_probe, edits = walk.wait_for_device is not None, [None] * len(self._columns)
        if is_probe or not self._columns[-1].seems_to_be_of(value):
            pairs = zip(self._columns, columns_of(value), strict=True)
            edits = [column.advance(items, is_probe=is_probe) for column, items in pairs]  # type: ignore[misc]
        self.is_changed = self.is_changed or any(edits)
        if not self.is_changed:
            return UNCHANGED
        reference = self._keep(edits, walk.journals, walk, path)
        return "long container", self.is_replaced, values.describe_container(value), reference

    def _keep(self, edits: list[Any], journals: Journals, walk: Walk, path: Path) -> Reference | None:
        journal, length = self._journal, len(self._columns[0].items)
        self._item_count += max(len(edit[1]) if edit else 0 for edit in edits)
        if journal is None or journal.is_lost or self._item_count > 2 * length + _SHORT:  # most of it is out of date
            journal, edits, self._item_count = Journal(), [(0, range(length))] * len(edits), length
        places = [edit[1] if edit else () for edit in edits]
        pairs = zip((column.items for column in self._columns), places, strict=True)
        new = [items if isinstance(some, range) else [items[at] for at in some] for items, some in pairs]
        size = sum(map(values.size_of, new)) * any(edits)
        if (when := journals.admit(journal.size + size)) is None:
            walk.left_out.append(path)
            self._journal = None
            return None
        if any(edits):
            drops = [edit[0] if edit else 0 for edit in edits]
            entry = partial(_pack_edits, walk, path, length, drops, places, new)
            journal.append(entry() if when == "now" else entry, size)
        self._journal = journal
        return journals.note(journal, journal.count)


def _pack_edits(walk: Walk, path: Path, length: int, drops: list[int], places: Any, new: list[list[Any]]) -> Any:
    in_place = Walk(walk.graph, None, walk.number)

    def pack(items: list[Any]) -> Any:
        kinds = set(map(type, items))
        if kinds <= ATOMS:
            return items
        if len(kinds) == 1 and isinstance(items[0], np.number):
            return values.pack_array(np.array(items))
        return [follow(None, item, in_place, (*path, 0))[1] for item in items]

    spans = [(some.start, some.stop) if isinstance(some, range) else list(some) for some in places]
    return length, list(zip(drops, spans, map(pack, new), strict=True))


def _kind_of(value: Any, earlier: Tracker | None, walk: Walk, path: Path) -> type[Tracker]:
    graph = walk.graph
    if values.is_constant(value):
        return Constant
    if graph.known_name(value) is not None:
        return Known
    if (home := graph.homes.get(id(value), path)) != path and graph.find(home) is value:
        return Alias
    if id(value) in walk.ancestors or len(path) > _DEEPEST:
        return Tracker
    if earlier is not None and earlier.is_mutable and type(earlier) is not Alias and type(value) is type(earlier.value):
        if type(earlier) is not Array and earlier.fits(value):
            return type(earlier)
        if type(earlier) is _Container:
            return _LongContainer
    is_container = isinstance(value, values.CONTAINERS)
    may_be_bulk = len(value) > _SHORT if is_container else values.is_array(value) or isinstance(value, nn.Module)
    if may_be_bulk and path[0] in graph.saving_roots and walk.journals and values.size_of(value) > CAP_BYTES:
        return Bulk
    if is_container:
        return _Container if walk.journals is None or len(value) <= _SHORT_AT_FIRST else _LongContainer
    if values.is_array(value):
        return Array
    if isinstance(value, values.GENERATORS):
        return Generator
    if values.name_of(type(value))[0].startswith("optuna.trial"):
        return Trial
    if graph.is_plain(value):
        return Object
    return _Stateful if is_stateful(type(value)) and not isinstance(value, values.DATA) else Tracker


def follow(earlier: Tracker | None, value: Any, walk: Walk, path: Path) -> tuple[Tracker, Any]:
    """`earlier` has followed that place so far. Return the tracker that does from now on, and the description."""
    # A tracker stays with its object until a set-up gives that another home. An alias may lose its own at any time.
    is_settled = walk.is_routine and type(earlier) is not Alias
    if is_settled and earlier is not None and value is earlier.value and earlier.fits(value):
        return earlier, earlier.describe(value, walk, path)
    kind, tracker = _kind_of(value, earlier, walk, path), earlier
    is_new = earlier is None or value is not earlier.value
    if is_new and walk.builds_loaders and kind not in (Constant, Alias) and STATE_DICT not in path:
        is_data = len(path) == 1 or isinstance(value, values.DATA)
        if is_data or kind is Tracker or values.size_of(value) > SMALL_TENSOR_BYTES:
            walk, tracker = replace(walk, is_baseline=True, builds_loaders=False), None
    if tracker is None or type(tracker) is not kind or not tracker.fits(value):
        tracker = kind(value, walk, tracker)
        if earlier is not None and not is_new and type(earlier) is not Alias:
            tracker.is_replaced = earlier.is_replaced
        if walk.is_baseline and tracker.is_mutable and kind is not Alias and STATE_DICT not in path:
            walk.graph.homes[id(value)] = path
    return tracker, tracker.describe(value, walk, path)

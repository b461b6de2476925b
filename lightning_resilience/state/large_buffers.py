"""Buffers that are too large to copy on suspicion, such as a memory bank."""

from lightning_resilience.state import values
from lightning_resilience.state.attributes import Attributes, some
from lightning_resilience.state.buffers import Buffers
from lightning_resilience.state.changes import Changes
from lightning_resilience.state.journal import NotRecorded, Reference
from lightning_resilience.state.source import StateSource
from lightning_resilience.state.trackers import Array, Walk


class LargeBuffers(StateSource):
    """Those that have changed in this run. It comes after `Buffers`."""

    key = "large buffers"

    def __init__(self, buffers: Buffers, changes: Changes, attributes: Attributes) -> None:
        self._buffers, self._changes, self._attributes, self._journals = (
            buffers,
            changes,
            attributes,
            attributes.journals,
        )
        self._trackers: dict[str, Array] = {}

    def capture(self) -> dict[str, Reference | None]:
        if not self._buffers.large:
            return {}
        walk, found = Walk(self._attributes.graph, self._journals), {}
        for name, buffer in self._buffers.large.items():
            # A callback's module is saved by the callback.
            if (
                name[0] != "<"
                and self._changes.has_changed(name, buffer)
                and not walk.graph.is_ignored(("model", name))
            ):
                if (tracker := self._trackers.get(name)) is None:
                    tracker = self._trackers[name] = Array(buffer, walk, None)
                    tracker.is_mutated = True
                tracker.changes_unseen = name in self._changes.unseen_buffers
                found[name] = tracker.describe(buffer, walk, ("model", name))[2]
        self._attributes.advise(walk)
        return found

    def restore(self, state: dict[str, Reference | None], *, own: bool) -> str | None:
        missing = []
        for name, reference in state.items():
            try:
                self._buffers.put(name, values.unpack_array(self._journals.read(reference)[0], self._buffers.device))
            except NotRecorded:
                missing.append(name)
        return f"{some(missing)} was beyond state_budget" if missing else None

"""Brings every rank's own state at one snapshot to the rank that writes the checkpoint."""

from collections.abc import Callable, Sequence

from lightning_resilience._util import serialization
from lightning_resilience._util.console import name_ranks
from lightning_resilience.comm.control_store import ControlStore
from lightning_resilience.comm.waiting import polls
from lightning_resilience.state.slots import Slot, Slots

_TIME_FOR_STATES = 5.0
_TIME_FOR_SHARDS = 120.0


class RankStates:
    """`wait` is for a healthy job, whose ranks may still be on their way to the snapshot."""

    def __init__(self, control: ControlStore, slots: Slots, compared: Sequence[str] = ()) -> None:
        self._control, self.slots, self._compared = control, slots, compared

    def send(self, serial: int, *, wait: bool) -> None:
        """One rank of each host passes on the states of all its ranks, dead ones included."""
        for rank, slot in self._on_this_host(serial, wait).items():
            self._control.put_large(f"state.{rank}", str(serial), (slot or Slot(serial, False, b"")).encode())

    def gather(self, serial: int, *, wait: bool) -> dict[int, Slot]:
        control, slots = self._control, self._on_this_host(serial, wait)
        for _ in polls(self._patience):
            remote = [rank for rank in range(control.world_size) if rank not in slots]
            if not remote or control.store is None or control.store.lost:
                break
            for rank in remote:
                if data := control.get_large(f"state.{rank}", str(serial)):
                    slots[rank] = Slot.decode(data)
        return {rank: slot for rank, slot in slots.items() if slot and slot.state}

    def gaps(self, slots: dict[int, Slot]) -> list[str]:
        gaps = []
        if missing := [rank for rank in range(self._control.world_size) if rank not in slots]:
            gaps.append(f"the random numbers, buffers and metrics of {name_ranks(missing)} were not recorded")
        provisional = [rank for rank, slot in slots.items() if slot.provisional]
        if provisional and (parts := self._changed_late(slots[self._control.rank])):
            gaps.append(f"the {' and '.join(parts)} of {name_ranks(provisional)} lack the end of the last step")
        return gaps

    def _changed_late(self, own: Slot) -> list[str]:
        """What the end of the step changed on this rank, it would have changed on the one that died there."""
        early = self.slots.read(self._control.rank, own.serial, ("provisional",))
        if early is None:
            return list(self._compared)
        before, after = serialization.loads(early.state), serialization.loads(own.state)
        return [part for part in self._compared if before[part] != after[part]]

    @property
    def _patience(self) -> float:
        return _TIME_FOR_SHARDS if self.slots.sharded else _TIME_FOR_STATES

    def _on_this_host(self, serial: int, wait: bool) -> dict[int, Slot | None]:
        is_final: Callable[[Slot | None], bool] = self.slots.is_final
        slots: dict[int, Slot | None] = dict.fromkeys(self._control.node.processes)
        for _ in polls(self._patience if wait else 0):
            slots |= {rank: self.slots.read(rank, serial) for rank, slot in slots.items() if not is_final(slot)}
            if all(map(is_final, slots.values())):
                break
        return slots

"""The part of a model that differs between ranks: its buffers and its metrics."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.wrappers.abstract import WrapperMetric

from lightning_resilience._compat.torch_private import own_buffers
from lightning_resilience._util.serialization import SMALL_TENSOR_BYTES, Packed, is_ordinary, pack, unpack

#: The most that one step copies.
CAP_BYTES = 4 * 2**20
# What a list entry counts for beside its contents, since each costs time too.
_ENTRY_BYTES = 256


class _PackedList:
    """A metric's list state only grows, so each entry is packed once."""

    def __init__(self) -> None:
        self.entries: list[Packed] = []
        self.size = 0
        self._counted = 0
        self._last: object = None

    def update(self, state: list[Any]) -> None:
        if len(state) < self._counted or (self._counted and state[self._counted - 1] is not self._last):
            self.entries, self.size, self._counted = [], 0, 0
        for entry in state[self._counted :]:
            self.size += _size(entry) + _ENTRY_BYTES
            if self.size <= CAP_BYTES:
                self.entries.append(pack(entry))
        self._counted, self._last = len(state), state[-1] if state else None


def _size(value: Any) -> int:
    """What can't be packed counts as too large."""
    return value.nbytes if is_ordinary(value) else CAP_BYTES + 1


class ModelState:
    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        """`roots` are the model, under the name "", and any modules that callbacks own."""
        self._roots = roots
        self._lists: dict[tuple[str, str], _PackedList] = {}
        self.rescan()

    def rescan(self) -> None:
        """Find the buffers and metrics. Walking the modules is too slow to do at each step."""
        modules = {
            name: module for prefix, root in self._roots.items() for name, module in root.named_modules(prefix=prefix)
        }
        self._buffers = {
            f"{name}.{attribute}".lstrip("."): (module, attribute)
            for name, module in modules.items()
            for attribute in own_buffers(module)
        }
        self._metrics = {name: module for name, module in modules.items() if isinstance(module, Metric)}
        # Some metrics count in plain attributes, as `RunningMean` does.
        self._counters = {
            name: [key for key, value in vars(metric).items() if type(value) is int]
            for name, metric in self._metrics.items()
        }

    def capture(self, changing: Collection[str]) -> dict[str, Any]:
        """Copy the small buffers, the large ones in `changing`, and the metrics, as far as the cap allows."""
        room, buffers, metrics, left_out = CAP_BYTES, {}, {}, []
        for name, (module, attribute) in self._buffers.items():
            buffer = own_buffers(module).get(attribute)
            if buffer is None or not is_ordinary(buffer):
                continue
            size = buffer.nbytes
            if size <= SMALL_TENSOR_BYTES or name in changing:
                if size <= room:
                    room -= size
                    buffers[name] = pack(buffer)
                else:
                    left_out.append(name)
        for name, metric in self._metrics.items():
            if metric.update_count or isinstance(metric, WrapperMetric):  # a wrapper does not count its updates
                states, size = self._capture_metric(name, metric, room)
                counters = {key: value for key in self._counters[name] if type(value := getattr(metric, key)) is int}
                metrics[name] = (counters, states) if states is not None else None
                if size <= room:
                    room -= size
                else:
                    left_out.append(name)
            else:
                metrics[name] = None
        return {"buffers": buffers, "metrics": metrics, "left out": left_out}

    def _capture_metric(self, name: str, metric: Metric, room: int) -> tuple[dict[str, Any] | None, int]:
        states, size = metric.metric_state, 0
        lists = {}
        for key, state in states.items():
            if isinstance(state, list):
                lists[key] = self._lists.setdefault((name, key), _PackedList())
                lists[key].update(state)
            size += lists[key].size if key in lists else _size(state)
        if size <= room:
            return {k: pack(s) if isinstance(s, Tensor) else lists[k].entries[:] for k, s in states.items()}, size
        # `compute` raises on empty lists, so their newest entries are better than none.
        newest = {key: state[-1:] for key, state in states.items() if isinstance(state, list)}
        if len(newest) == len(states) and sum(_size(entry) for state in newest.values() for entry in state) <= room:
            return {key: [pack(entry) for entry in state] for key, state in newest.items()}, size
        return None, size

    def restore(self, state: Mapping[str, Any], device: torch.device) -> None:
        self.rescan()
        for name, packed in state["buffers"].items():
            if name in self._buffers:
                module, attribute = self._buffers[name]
                buffer, value = getattr(module, attribute), unpack(packed)
                if buffer is not None and (buffer.shape, buffer.dtype) == (value.shape, value.dtype):
                    buffer.detach().copy_(value)
                else:
                    setattr(module, attribute, value.to(device))
        for name, saved in state["metrics"].items():
            if (metric := self._metrics.get(name)) is not None:
                _restore_metric(metric, saved)


def _restore_metric(metric: Metric, saved: tuple[dict[str, int], dict[str, Any]] | None) -> None:
    Metric.reset(metric)  # not a wrapper's own, which would reset its children too
    if saved is None:
        return
    counters, states = saved
    vars(metric).update(counters)
    for key, state in states.items():
        if isinstance(state, list):
            device = "cpu" if metric.compute_on_cpu else metric.device
            setattr(metric, key, [unpack(entry).to(device) for entry in state])
        else:
            setattr(metric, key, unpack(state).to(metric.device))


def apply_to_state_dict(state: Mapping[str, Any], state_dict: dict[str, Any]) -> None:
    """Put the snapshot's values where `forward` may since have changed the live ones."""
    packed = dict(state["buffers"])
    for name, saved in state["metrics"].items():
        packed.update((f"{name}.{key}", value) for key, value in (saved[1] if saved else {}).items())
    for name in packed.keys() & state_dict.keys():
        value = packed[name]
        state_dict[name] = [unpack(entry) for entry in value] if isinstance(value, list) else unpack(value)

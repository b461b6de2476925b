"""The part of a model that is neither weights nor buffers: its metrics and its modes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.wrappers.abstract import WrapperMetric

from lightning_resilience._util.serialization import Packed, StateDict, is_ordinary, pack, unpack
from lightning_resilience.state.source import RankState, StateSource
from lightning_resilience.state.values import is_metric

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


class CopyBudget(StateSource):
    """Comes before the sources that share it. Its state is the list of what then does not fit."""

    key, needs_end_of_step = "left out", False

    def capture(self) -> list[str]:
        self.room = CAP_BYTES
        self._left_out: list[str] = []
        return self._left_out

    def spend(self, name: str, size: int) -> bool:
        if fits := size <= self.room:
            self.room -= size
        else:
            self._left_out.append(name)
        return fits

    def restore(self, state: list[str], *, own: bool) -> str | None:
        return f"{', '.join(state[:3])} was too large to record" if state else None


def modules_of(roots: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """`roots` are the model, under the name "", and any modules that callbacks own."""
    return (named for prefix, root in roots.items() for named in root.named_modules(prefix=prefix))


class Metrics(StateSource):
    """The states of torchmetrics' metrics."""

    key, is_bulky = "metrics", True

    def __init__(self, roots: Mapping[str, nn.Module], budget: CopyBudget) -> None:
        self._roots, self._budget = roots, budget
        self._lists: dict[tuple[str, str], _PackedList] = {}

    def rescan(self) -> None:
        self._metrics = {name: module for name, module in modules_of(self._roots) if is_metric(module)}
        # Some metrics count in plain attributes, as `RunningMean` does.
        self._counters = {
            name: [key for key, value in vars(metric).items() if type(value) is int]
            for name, metric in self._metrics.items()
        }

    def capture(self) -> StateDict:
        metrics: StateDict = dict.fromkeys(self._metrics)
        for name, metric in self._metrics.items():
            if metric.update_count or isinstance(metric, WrapperMetric):  # a wrapper does not count its updates
                states, size = self._capture_metric(name, metric, self._budget.room)
                counters = {key: value for key in self._counters[name] if type(value := getattr(metric, key)) is int}
                metrics[name] = (counters, states) if states is not None else None
                self._budget.spend(name, size)
        return metrics

    def _capture_metric(self, name: str, metric: Metric, room: int) -> tuple[StateDict | None, int]:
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

    def restore(self, state: StateDict, *, own: bool) -> None:
        for name in state.keys() & self._metrics.keys():
            _restore_metric(self._metrics[name], state[name])


def _restore_metric(metric: Metric, saved: tuple[dict[str, int], StateDict] | None) -> None:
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


def put_metrics_into(state: RankState, state_dict: StateDict) -> None:
    """Put the snapshot's values where `forward` may since have changed the live ones."""
    packed: StateDict = {}
    for name, saved in state["metrics"].items():
        packed.update((f"{name}.{key}", value) for key, value in (saved[1] if saved else {}).items())
    for name in packed.keys() & state_dict.keys():
        value = packed[name]
        state_dict[name] = [unpack(entry) for entry in value] if isinstance(value, list) else unpack(value)


class Modes(StateSource):
    """Which weights are frozen and which modules are in eval mode. Hooks set these, and no `state_dict` has them."""

    key, needs_end_of_step = "modes", False

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.rescan()

    def rescan(self) -> None:
        self._weights = dict(self._model.named_parameters())
        self._modules = dict(self._model.named_modules())
        self._names = list(self._weights)

    def capture(self) -> dict[str, list[str]]:
        return {
            "weights": self._names,
            "frozen": [name for name, weight in self._weights.items() if not weight.requires_grad],
            "evaluating": [name for name, module in self._modules.items() if not module.training],
        }

    def restore(self, state: Mapping[str, Sequence[str]], *, own: bool) -> str | None:
        self.rescan()
        frozen, evaluating = set(state["frozen"]), set(state["evaluating"])
        for name in self._weights.keys() & state["weights"]:
            self._weights[name].requires_grad_(name not in frozen)
        for name, module in self._modules.items():
            module.training = name not in evaluating
        changed = self._weights.keys() ^ state["weights"]  # as after pruning
        return f"the model's parameters are not those that were saved ({min(changed)})" if changed else None

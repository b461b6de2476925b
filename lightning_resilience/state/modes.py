"""Which weights are frozen and which modules are in eval mode. Hooks set these once, and no `state_dict` has them."""

from collections.abc import Mapping, Sequence

from torch import nn


class Modes:
    """Reads and sets them on one model."""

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

    def restore(self, saved: Mapping[str, Sequence[str]]) -> set[str]:
        """Return the weights that only one side has, as after pruning."""
        self.rescan()
        frozen, evaluating = set(saved["frozen"]), set(saved["evaluating"])
        for name in self._weights.keys() & saved["weights"]:
            self._weights[name].requires_grad_(name not in frozen)
        for name, module in self._modules.items():
            module.training = name not in evaluating
        return self._weights.keys() ^ saved["weights"]

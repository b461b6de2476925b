"""Records how an epoch's stream of batches came about, so that a resume can rebuild it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from lightning_resilience import plain
from lightning_resilience.checkpoint import rng

#: The points at which random numbers shape an epoch: the loader is built, the epoch's hooks run, the iterator is
#: made, and the first batch is drawn (`RandomSampler` takes its seed only then).
Milestone = Literal["build", "start", "iterate", "draw"]


def _samplers(loaders: Sequence[object]) -> list[Any]:
    found = []
    for loader in loaders:
        batch_sampler = getattr(loader, "batch_sampler", None)
        found += [getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    return found


def generators_of(loaders: Sequence[object]) -> list[torch.Generator]:
    candidates = (getattr(owner, "generator", None) for owner in (*loaders, *_samplers(loaders)))
    return list({id(found): found for found in candidates if isinstance(found, torch.Generator)}.values())


class Milestones:
    """While training, passing a milestone records the random state. While resuming, it brings that state back."""

    def __init__(self, device: torch.device, loaders: Callable[[], Sequence[object]]) -> None:
        self.recorded: dict[str, bytes] = {}
        self.replaying = False
        self._device, self._loaders = device, loaders

    def reach(self, milestone: Milestone) -> None:
        loaders = self._loaders()
        generators = generators_of(loaders)
        samplers = [sampler for sampler in _samplers(loaders) if type(getattr(sampler, "epoch", None)) is int]
        if not self.replaying:
            state = rng.capture(self._device, generators), [sampler.epoch for sampler in samplers]
            self.recorded[milestone] = plain.dumps(state)
        elif milestone in self.recorded:
            random_state, epochs = plain.loads(self.recorded[milestone])
            rng.restore(random_state, self._device, generators)
            for sampler, epoch in zip(samplers, epochs, strict=False):
                if sampler.epoch != epoch:
                    sampler.epoch = epoch

"""Applies `EpochEnd` to Lightning's training loaders."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import IterableDataset

from lightning_resilience.patches import Patches
from lightning_resilience.plugins import internals
from lightning_resilience.sync.uneven import EpochEnd, UnevenPolicy


class EvenEpochs:
    """Sized loaders agree once per epoch. Others agree at each batch, from the one that Lightning has read ahead."""

    def __init__(self, trainer: Trainer, policy: UnevenPolicy, patches: Patches) -> None:
        self._trainer = trainer
        self._end = EpochEnd(policy, trainer.strategy.root_device)
        self._agreed_for: object = None
        self._sized = False
        patches.before(*internals.before_first_iterator(trainer), self._limit_loader)
        patches.around(trainer.fit_loop.epoch_loop, "advance", self._advance)

    def _limit_loader(self) -> None:
        """Before Lightning works out the validation interval, and the steps that schedulers are sized by."""
        shortest = self._end.agree_on_length(internals.planned_train_batches(self._trainer))
        if shortest is not None:
            internals.limit_train_batches(self._trainer, shortest)

    def _advance(self, original: Callable[[Any], None], fetcher: Any) -> None:
        if internals.step_takes_iterator(fetcher):  # the user's step decides when to fetch
            return original(fetcher)
        iterators = internals.train_iterators(self._trainer)
        if iterators is not self._agreed_for:
            self._agreed_for = iterators
            shortest = self._end.agree_on_length(fetcher.length)  # a batch sampler's can change with the epoch
            data_sets = [getattr(loader, "dataset", None) for loader in internals.train_loaders(self._trainer)]
            # An iterable data set's `__len__` is only an estimate, and often one of all shards together.
            self._sized = shortest is not None and not any(isinstance(found, IterableDataset) for found in data_sets)
            if shortest is not None:
                fetcher.length, fetcher.done = shortest, fetcher.fetched >= shortest
        original(fetcher if self._sized else _AgreeingFetcher(fetcher, self._end, self._trainer.fit_loop.batch_idx + 1))


class _AgreeingFetcher:
    def __init__(self, fetcher: Any, end: EpochEnd, batches_done: int) -> None:
        self._fetcher, self._end, self._batches_done = fetcher, end, batches_done

    @property
    def done(self) -> bool:
        return bool(self._fetcher.done)

    def __next__(self) -> Any:
        fetched = next(self._fetcher, None)
        own = 0 if fetched is None else 1 if self._fetcher.done else 2
        least = self._end.agree_on_rest(self._batches_done, own)
        self._fetcher.done = least < 2
        if least == 0:
            raise StopIteration
        return fetched

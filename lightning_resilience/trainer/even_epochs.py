"""Ends a training epoch on all ranks with the shortest."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import IterableDataset

from lightning_resilience._util.patches import Patches
from lightning_resilience.sync.uneven import EpochEnd, UnevenPolicy
from lightning_resilience.trainer import internals


def has_true_length(trainer: Trainer) -> bool:
    """An iterable data set's `__len__` is only an estimate, and often one of all shards together."""
    data_sets = [getattr(loader, "dataset", None) for loader in internals.train_loaders(trainer)]
    return not any(isinstance(found, IterableDataset) for found in data_sets)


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
        if lengths := self._end.gather_lengths(internals.planned_train_batches(self._trainer)):
            internals.limit_train_batches(self._trainer, min(lengths))

    def _advance(self, original: Callable[[Any], None], fetcher: Any) -> None:
        if internals.step_takes_iterator(fetcher):  # the user's step decides when to fetch
            return original(fetcher)
        iterators = internals.train_iterators(self._trainer)
        if iterators is not self._agreed_for:
            self._agreed_for = iterators
            lengths = self._end.gather_lengths(fetcher.length)  # a batch sampler's can change with the epoch
            self._sized = lengths is not None and has_true_length(self._trainer)
            if lengths:
                fetcher.length, fetcher.done = min(lengths), fetcher.fetched >= min(lengths)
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

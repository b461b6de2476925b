"""Moves the training loaders to the place in the epoch where a snapshot was taken."""

import itertools
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from tqdm import tqdm

from lightning_resilience._compat import torch_private
from lightning_resilience._compat.torch_needs import SKIPPING_BATCHES
from lightning_resilience._util.console import is_terminal
from lightning_resilience._util.patches import Patches
from lightning_resilience._util.serialization import StateDict
from lightning_resilience.state import loader_states, rng
from lightning_resilience.state.data_position import Milestones
from lightning_resilience.state.snapshot import LoopState
from lightning_resilience.state.values import attributes_of, batch_checksum
from lightning_resilience.trainer import internals
from lightning_resilience.trainer.namespace import Trainer
from lightning_resilience.watch.phases import Phases


class LoaderPosition:
    """By state where loaders have one, by index where they have indices, and otherwise by drawing the batches again."""

    def __init__(self, trainer: Trainer, milestones: Milestones, phases: Phases, *, replay: bool) -> None:
        self._trainer, self._milestones, self._phases, self._replay = trainer, milestones, phases, replay
        self._fetcher, self._loaders = internals.train_fetcher(trainer), internals.train_loaders(trainer)
        self._has_workers = [bool(getattr(loader, "num_workers", 0)) for loader in self._loaders]
        #: Why the batches from here on may not be those of an unbroken run.
        self.differences: list[str] = []
        #: Whether the loaders' own `load_state_dict` has done it.
        self.is_restored, self.remark = False, ""

    def move(self, loop: LoopState, states: Sequence[Any] | None, expected: int | None, random: StateDict) -> set[int]:
        """`expected` is the checksum of the batch that came next, with that `random` state, if it is known.

        Return the ids of the objects that their own `load_state_dict` has restored.
        """
        batches, early = loop["batches_drawn"], loop["iterated_early"]
        is_over = self._trainer.fit_loop.epoch_loop.batch_progress.is_last_batch
        if not early and any(map(torch_private.has_live_workers, self._loaders)):
            self.differences.append("persistent loader workers start new random streams")
        by_state = states is not None and not (self._replay and any(self._has_workers))
        if not batches and all(map(loader_states.is_replayable, self._loaders)):
            by_state = False  # before its first batch, torchdata's sampler still shows the last epoch's count
        by_index = batches and not is_over and self._can_skip()
        if states is not None and by_state:
            self.is_restored = self._try_state(states, batches, None if is_over else expected, random)
        if by_index and not by_state:
            self._by_index(batches, early)
        elif not self.is_restored:
            if by_state or not early:
                self._iterate(early)
            self._by_replay(0 if is_over else batches, is_checked=by_state and expected is not None)
        if (self.is_restored or (by_index and not by_state)) and batches and not is_over and any(self._has_workers):
            self.differences.append("any random numbers in loader workers start anew (replay_batches=True cures that)")
        self._fetcher.fetched += loop["fetch_offset"]
        return set(map(id, loader_states.stateful_parts(self._loaders))) if self.is_restored else set()

    def _try_state(self, states: Sequence[Any], batches: int, expected: int | None, random: StateDict) -> bool:
        before = [
            (attributes_of(part), dict(attributes_of(part))) for part in loader_states.stateful_parts(self._loaders)
        ]
        try:
            self._by_state(states, batches)
            if expected is None:
                return True
            rng.restore(random, self._trainer.strategy.root_device, [])
            fetched = next(self._fetcher, None)
            if fetched is not None and batch_checksum(fetched[0]) == expected:
                self._fetcher.combined_loader.reset()
                self._by_state(states, batches)
                return True
            trouble = "gives another batch than came before the failure"
        except Exception as error:
            trouble = f"fails ({error!r})"
        self.remark = f"restoring the loader {trouble}, so the epoch is replayed."
        self._fetcher.combined_loader.reset()
        for attributes, old in before:  # or it might take the loaded state up again
            attributes.clear()
            attributes.update(old)
        return False

    def _iterate(self, early: bool) -> None:
        """`early` says that `setup_data` has made the epoch's iterator already, which must then leave no trace."""
        if early:
            self._fetcher.combined_loader.reset()
        self._milestones.reach("iterate")
        iter(self._fetcher)

    def _by_state(self, states: Sequence[Any], batches: int) -> None:
        self._milestones.reach("iterate")
        loader_states.restore(self._loaders, states)
        if not batches:
            loader_states.forget_restore(self._loaders)
        self._milestones.reach("iterate", with_attributes=False)
        iter(self._fetcher)
        self._milestones.reach("draw")
        for loader, iterator in zip(self._loaders, internals.train_iterators(self._trainer).iterators, strict=True):
            # A generator takes the state up only when it runs, and must not do so in the next epoch.
            if internals.length_of(self._trainer, loader) == batches and not loader_states.remembers_restore(loader):
                next(iterator, None)
        internals.count_skipped_batches(self._trainer, batches)
        if batches:  # it also starts its real iterator only then, which the unbroken run did at the first batch
            iterators = internals.train_iterators(self._trainer).iterators
            iterators[:] = [self._starting_as_before(it) if isinstance(it, Generator) else it for it in iterators]

    def _starting_as_before(self, batches: Iterator[Any]) -> Iterator[Any]:
        with Patches() as patches:
            torch_private.around_iterators_start(self._as_at_first_draw, patches)
            first = list(itertools.islice(batches, 1))
        yield from itertools.chain(first, batches)

    @contextmanager
    def _as_at_first_draw(self) -> Iterator[None]:
        now = self._milestones.random_state()
        self._milestones.set_random_state(self._milestones.recorded["draw"])
        try:
            yield
        finally:
            self._milestones.set_random_state(now)

    def _can_skip(self) -> bool:
        if not SKIPPING_BATCHES.are_met or (any(self._has_workers) and (self._replay or self._milestones.cycles)):
            return False
        return self._fetcher.length is not None and all(map(torch_private.has_indices, self._loaders))

    def _by_index(self, batches: int, early: bool) -> None:
        with_workers = [loader for loader, has in zip(self._loaders, self._has_workers, strict=True) if has]
        with Patches() as patches:
            torch_private.skip_first_indices(with_workers, batches, patches)  # workers begin to load at once
            if with_workers or not early:
                self._iterate(early)
        self._milestones.reach("draw")
        for index in range(batches):
            if index in self._milestones.cycles:  # a shorter loader begins anew
                self._milestones.reach_cycle(index)
                next(self._fetcher, None)
                continue
            for iterator, has in zip(
                internals.train_iterators(self._trainer).iterators, self._has_workers, strict=True
            ):
                if not has:
                    torch_private.skip_index(iterator)
            internals.count_skipped_batches(self._trainer, 1)

    def _by_replay(self, batches: int, *, is_checked: bool) -> None:
        self._milestones.reach("draw")
        if (
            batches
            and not is_checked
            and any(
                loader_states.is_stateful(loader) and not loader_states.is_replayable(loader)
                for loader in self._loaders
            )
        ):
            self.differences.append("a stateful loader is replayed, not restored")
        hidden = not (batches and self._trainer.is_global_zero and sys.stderr)
        options = {"unit": "batch", "delay": 1, "mininterval": 0.1 if is_terminal() else 2}
        draws, before = False, None
        for index in tqdm(range(batches), "[resilience] replaying the epoch", disable=hidden, **options):  # type: ignore[call-overload]
            with self._phases.nested("resume", self._phases.deadlines.of("rank_zero")):  # for each batch
                is_cycle = self._milestones.reach_cycle(index)
                if isinstance(drawn := next(self._fetcher, None), Iterator):  # `training_step` takes the iterator
                    next(drawn, None)
            if not draws:
                after = rng.capture(torch.device("cpu"), [])
                draws, before = before not in (None, after) and not is_cycle, after
        # In the unbroken run the model drew between those batches, so the loader got other numbers.
        if draws and not all(map(torch_private.has_indices, self._loaders)):
            self.differences.append("the loader draws from the same random numbers as the model")

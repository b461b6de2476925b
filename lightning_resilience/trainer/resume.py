"""Puts a Trainer back exactly where a snapshot was taken, and runs the fit loop on from there."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, ModelCheckpoint

from lightning_resilience._compat import torch_private
from lightning_resilience._util import serialization
from lightning_resilience._util.console import say
from lightning_resilience._util.patches import Patches
from lightning_resilience.checkpoint.saved_state import SavedState
from lightning_resilience.state import loader_states
from lightning_resilience.state.data_position import samples_per_batch
from lightning_resilience.trainer import internals
from lightning_resilience.trainer.loader_position import LoaderPosition
from lightning_resilience.trainer.recorder import Recorder
from lightning_resilience.trainer.trainer_state import TrainerState
from lightning_resilience.watch.phases import Phases

_FINDERS = (BatchSizeFinder, LearningRateFinder)
# Ranks that were not stopped yet may write for a moment after our save.
_WRITES_AFTER_SAVE = 5.0


class Resume:
    def __init__(
        self,
        trainer: Trainer,
        path: Path,
        phases: Phases,
        patches: Patches,
        *,
        shown: str,
        restarted: bool,
        replay: bool,
    ) -> None:
        self._trainer, self._path, self._phases, self._restarted = trainer, path, phases, restarted
        self._shown, self._replay = shown, replay
        self._saved: SavedState
        self._differences: list[str] = []
        self._patches = patches
        # A finder trains at the start of `fit` and then restores a checkpoint of its own, so ours must come after it.
        self._loads_late = any(isinstance(callback, _FINDERS) for callback in internals.callbacks(trainer))
        if not self._loads_late:
            patches.around(*internals.load_checkpoint(trainer), self._load_in_place_of_users)

    def _load_in_place_of_users(self, original: Callable[..., None], /, *users_choice: Any) -> None:
        """Our checkpoint is later than any `ckpt_path` of the same run."""
        with self._loading():
            original(str(self._path), **internals.TRUSTED)
        self._read(internals.loaded_checkpoint(self._trainer))

    def finish_loading(self) -> None:
        if self._loads_late:
            with self._loading():
                checkpoint = internals.restore_everything(self._trainer, str(self._path))
            self._read(checkpoint)
        if self._trainer.global_step != self._step:
            raise RuntimeError(
                f"{self._path} is of step {self._step}, but a hook has since put the Trainer at step "
                f"{self._trainer.global_step}. Start afresh with ResilienceCallback(resume=False)."
            )

    def _read(self, checkpoint: dict[str, Any]) -> None:
        self._saved, self._step = SavedState.read(checkpoint, self._path), checkpoint["global_step"]

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RuntimeError(
                f"The run's checkpoint {self._path} can't be loaded: {error}\nDelete that file to go back to the one "
                "before it, or start afresh with ResilienceCallback(resume=False)."
            ) from error

    def run(self, recorder: Recorder, original: Callable[[], None]) -> None:
        """Takes the place of the fit loop's `run`, whose own way to resume skips or repeats parts of an epoch."""
        trainer, saved, state = self._trainer, self._saved, recorder.state
        fit_loop = trainer.fit_loop
        own = trainer.global_rank in saved.ranks and saved.world_size == trainer.world_size
        local = serialization.loads(saved.ranks.get(trainer.global_rank) or saved.ranks[min(saved.ranks)])
        loop = saved.loop
        self._compare_optimizers(state)
        state.gradient_order, state.iterated_early = loop["gradient_order"], loop["iterated_early"]
        state.changes.recall(loop["changing"])
        state.milestones.recorded = local["milestones"] if own else {}
        state.milestones.replaying = True
        internals.forget_restart(trainer)

        # The hooks at the start of training and of the epoch run again, because they set things that no checkpoint
        # holds. What they do to the things that it does hold is then undone.
        small, progress = state.capture_small(), state.progress.capture()
        weights = serialization.fingerprints(state.local_weights())
        with state.logger_resume.muted(), self._keeping_parameter_groups():
            with self._as_of_epoch(loop["train_loader_epoch"]):
                fit_loop.setup_data()
            fit_loop.reset()
            self._set_up_validation(loop)
            fit_loop.on_run_start()
            internals.restore_loop_extras(trainer, loop)
            if saved.moment != "finished":
                fit_loop.on_advance_start()
        state.progress.restore(progress)
        loop = self._fit_to_world_size(loop)
        state.fetch_offset = loop["fetch_offset"]
        if serialization.fingerprints(state.local_weights()) != weights:
            internals.reload_weights(trainer, str(self._path))
        state.restore_small(small)
        if changed := state.modes.restore(loop["modes"]):
            self._differences.append(f"the model's parameters are not those that were saved ({min(changed)})")
        if own and local["initial seed"] != state.initial_seed:
            self._differences.append(
                "the script sets no seed, so a split or anything else that it draws before fit differs"
            )
        self._overwrite_lost_attempts_files(since=loop["time"])
        trainer.should_stop = loop["should_stop"]

        if saved.moment != "finished":
            self._phases.enter("resume")
            self._lay_out_buckets(recorder)
            position = LoaderPosition(trainer, state.milestones, self._phases, replay=self._replay)
            state.restored_states = local["loaders"] if own else None
            position.move(loop, state.restored_states)
            self._differences += position.differences
        if state.ddp is not None:
            state.ddp.require_forward_param_sync = loop["syncs_buffers_next"]
        state.milestones.replaying = False
        if (saved.world_size > 1) != (trainer.world_size > 1) and not fit_loop.epoch_loop.batch_progress.is_last_batch:
            local["logged values"] = {}  # `sync_dist` means something else now, and Lightning refuses the change
        state.restore_local(local, own=own)
        self._announce(local["left out"])
        if saved.moment != "finished":
            state.logger_resume.restore(local["log"], serialization.loads(saved.ranks[loop["saver"]])["log"])
            state.goodput.begin_training(loop["useful_seconds"])
            self._train_on(recorder)
        fit_loop.on_run_end()

    def _overwrite_lost_attempts_files(self, since: float) -> None:
        """`ModelCheckpoint` would put a `last-v1.ckpt` beside a `last.ckpt` that it wrote after the snapshot."""
        until = self._path.stat().st_mtime + _WRITES_AFTER_SAVE
        resumed = time.time()

        def exists(original: Callable[..., bool], path: str, trainer: Trainer) -> bool:
            is_ours = os.path.lexists(path) and since <= os.lstat(path).st_mtime + 0.01 < min(until, resumed)
            return original(path, trainer) and not trainer.strategy.broadcast(is_ours)

        for callback in internals.callbacks(self._trainer):
            if isinstance(callback, ModelCheckpoint):
                self._patches.around(callback, "file_exists", exists)

    def _train_on(self, recorder: Recorder) -> None:
        fit_loop = self._trainer.fit_loop
        epoch_loop = fit_loop.epoch_loop
        once = Patches()

        def continue_epoch(original: object, fetcher: Any) -> None:
            once.undo()
            internals.profile_fetches(self._trainer)
            recorder.continue_epoch(self._saved.moment)
            if self._saved.moment == "after_batch":
                epoch_loop.on_advance_end(fetcher)  # validation, if it is due

        once.around(epoch_loop, "reset", lambda original: None)
        once.around(epoch_loop, "on_run_start", continue_epoch)
        with suppress(StopIteration):
            if 0 <= (fit_loop.max_epochs or 0) <= self._trainer.current_epoch:  # the user has shortened the run
                return once.undo()
            fit_loop.advance()
            fit_loop.on_advance_end()
            loader_states.forget_restore(internals.train_loaders(self._trainer))
            while not fit_loop.done:
                fit_loop.on_advance_start()
                fit_loop.advance()
                fit_loop.on_advance_end()

    def _fit_to_world_size(self, loop: dict[str, Any]) -> dict[str, Any]:
        """On another number of ranks, the same share of the epoch is another number of batches. None is skipped."""
        trainer, saved = self._trainer, self._saved
        if saved.world_size == trainer.world_size:
            return loop
        self._differences.append(f"the run had {saved.world_size} ranks and now has {trainer.world_size}")
        progress = trainer.fit_loop.epoch_loop.batch_progress
        if progress.is_last_batch:
            drawn = internals.train_fetcher(trainer).length or progress.current.ready
        elif loop["samples_per_batch"] and (size := samples_per_batch(internals.train_loaders(trainer))):
            drawn = loop["batches_drawn"] * loop["samples_per_batch"] // size
            drawn -= drawn % trainer.accumulate_grad_batches
        else:
            drawn = 0
            self._differences[-1] += ", so the epoch begins again" * bool(loop["batches_drawn"])
        vars(progress.current).update(dict.fromkeys(vars(progress.current), drawn))
        return loop | {"batches_drawn": drawn, "fetch_offset": 0}

    def _compare_optimizers(self, state: TrainerState) -> None:
        given, state.optimizer_settings = state.optimizer_settings, self._saved.loop["optimizer_settings"]
        changes = [
            f"{name} is now {value} and was {earlier[name]}"
            for now, earlier in zip(given, state.optimizer_settings, strict=False)
            for name, value in now.items()
            if earlier.get(name, value) != value
        ]
        if changes and self._trainer.is_global_zero:
            shown = "; ".join(list(dict.fromkeys(changes))[:3])
            say(
                f"the script's optimizer has changed ({shown}), but the run goes on with its saved settings. "
                "To use the new ones, start afresh with ResilienceCallback(resume=False)."
            )

    @contextmanager
    def _keeping_parameter_groups(self) -> Iterator[None]:
        """A hook that runs again may add a group that the checkpoint has brought back already."""

        def add(optimizer: Any, original: Callable[[dict[str, Any]], None], group: dict[str, Any]) -> None:
            added = [group["params"]] if isinstance(group["params"], torch.Tensor) else list(group["params"])
            known = {id(weight) for present in optimizer.param_groups for weight in present["params"]}
            if not known.issuperset(map(id, added)):
                original(group | {"params": added})

        patches = Patches()
        for optimizer in self._trainer.optimizers:
            patches.around(optimizer, "add_param_group", partial(add, optimizer))
        try:
            yield
        finally:
            patches.undo()

    @contextmanager
    def _as_of_epoch(self, epoch: float) -> Iterator[None]:
        """A loader may depend on the epoch in which it was built."""
        counter = self._trainer.fit_loop.epoch_progress.current
        now = counter.completed
        counter.completed = int(epoch) if epoch >= 0 else now
        try:
            yield
        finally:
            counter.completed = now

    def _set_up_validation(self, loop: dict[str, Any]) -> None:
        """Building a loader and starting its persistent workers draw random numbers, once. That must be behind us."""
        trainer = self._trainer
        if loop["validation_workers"] is None:
            return
        trainer.validating = True
        with self._as_of_epoch(loop["validation_loader_epoch"]):
            trainer.fit_loop.epoch_loop.val_loop.setup_data()
        trainer.training = True
        for loader, started in zip(
            internals.validation_loaders(trainer) or [], loop["validation_workers"], strict=False
        ):
            if started:
                iter(loader)

    def _lay_out_buckets(self, recorder: Recorder) -> None:
        ddp, order = recorder.state.ddp, recorder.state.gradient_order
        if ddp is None or self._trainer.world_size < 3 or (ddp.find_unused_parameters and not ddp.static_graph):
            return
        weights = dict(self._trainer.lightning_module.named_parameters())
        reduced = {id(weight) for weight in torch_private.reduced_parameters(ddp) or ()}
        ordered = [weights[name] for name in order if name in weights and id(weights[name]) in reduced]
        if reduced and len(ordered) == len(reduced):
            torch_private.lay_out_buckets(ddp, ordered)
        elif self._saved.world_size == self._trainer.world_size:
            self._differences.append("DDP sums the first step's gradients in another order")

    def _announce(self, left_out: list[str]) -> None:
        trainer = self._trainer
        self._phases.enter("resume")
        if not trainer.is_global_zero:
            return
        if self._saved.moment == "finished":
            return say(f"this fit had finished at step {trainer.global_step} before the restart; going on from there.")
        differences = self._saved.differences + self._differences
        if left_out:
            differences.append(f"{', '.join(left_out[:3])} was too large to record")
        line = f"resuming at step {trainer.global_step}"
        if not self._restarted:
            line += f" from {self._shown} (to start afresh, delete that run's folder or pass resume=False)"
        say(line + (f", but not exactly: {'; '.join(differences)}." if differences else "."))

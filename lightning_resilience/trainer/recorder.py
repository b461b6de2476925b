"""Takes a snapshot after each update, and keeps the weights from being saved while they change."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch.optim import Optimizer

from lightning_resilience._util import serialization
from lightning_resilience._util.console import say
from lightning_resilience._util.memory import tightest_memory
from lightning_resilience._util.patches import Patches
from lightning_resilience.checkpoint.periodic import PeriodicCheckpointer
from lightning_resilience.checkpoint.rank_states import COMPARED_PARTS
from lightning_resilience.state import loader_states, optimizer_shards
from lightning_resilience.state.data_position import Milestone
from lightning_resilience.state.gate import HeldState, Moment, StepSnapshot, UpdateGate, serial_of
from lightning_resilience.state.model_state import CAP_BYTES
from lightning_resilience.state.slots import SlotKind, Slots
from lightning_resilience.state.staging import Staged, Staging
from lightning_resilience.trainer import internals
from lightning_resilience.trainer.trainer_state import TrainerState
from lightning_resilience.watch import nccl
from lightning_resilience.watch.device_queue import Event
from lightning_resilience.watch.phases import Phases

#: Above this only two ranks copy the state before a validation or an epoch's end. One failure leaves one of them.
SMALL_STATE_BYTES = 256 * 2**20
_MOST_MEMORY = 0.9


class Recorder:
    def __init__(self, state: TrainerState, phases: Phases, gate: UpdateGate, slots: Slots, patches: Patches) -> None:
        self.state, trainer = state, state.trainer
        self._trainer, self._phases, self._gate, self._slots = trainer, phases, gate, slots
        self.periodic: PeriodicCheckpointer | None = None
        slots.sharded = any(map(optimizer_shards.is_sharded, trainer.optimizers))
        state.queue.prepare_to_read()
        self._staging = Staging(state.queue)
        self._kept = -1
        self._staged_provisional: tuple[int, Staged | None, Event | None] | None = None
        self._provisional: tuple[int, dict[str, Any]] | None = None
        #: Whether a provisional record has been the same as its snapshot in every step so far. None at first.
        self._provisional_is_enough: bool | None = None
        #: For a sharded model: puts this rank's shards where they outlive it.
        self.take_shard_copy: Callable[[HeldState], None] | None = None
        self._after_fetch: Callable[[], None] | None = None
        self._fetcher_patches = Patches()
        patches.before(*internals.teardown(trainer), self._fetcher_patches.undo)
        patches.on_undo(self._fetcher_patches.undo)
        self._updating = False
        self._paused = self._new_epoch = True
        #: Whether gradients have built up since the last snapshot.
        self._window_open = False
        self._warned: set[str] = set()
        self._order_hooks: list[Any] = []
        self._arrivals: dict[str, None] = {}

        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        patches.around(fit_loop, "setup_data", self._set_up_data)
        patches.before(*internals.before_first_iterator(trainer), self._before_early_iterator)
        patches.before(fit_loop, "on_advance_start", partial(self._reach, "start"))
        patches.around(epoch_loop, "on_run_start", self._begin_epoch)
        patches.around(epoch_loop, "advance", self._advance)
        patches.after(*internals.before_update(trainer), self._begin_update)
        patches.before(epoch_loop.val_loop, "run", self._pause)
        patches.before(fit_loop, "on_advance_end", self._pause)
        for optimizer in trainer.optimizers:
            if isinstance(optimizer, Optimizer) and not trainer.lightning_module.automatic_optimization:
                patches.on_undo(optimizer.register_step_pre_hook(self._before_bare_step).remove)
                patches.on_undo(
                    optimizer.register_step_post_hook(lambda stepped, *_: state.gradients.note_step(stepped)).remove
                )
        patches.on_undo(self._stop_recording_order)

    def on_before_backward(self) -> None:
        self._arrivals.clear()
        queue = self.state.queue
        if self._trainer.world_size > 1 and not (internals.is_accumulating(self._trainer) or queue.is_capturing):
            batches = self._trainer.fit_loop.epoch_loop.batch_progress.total.completed + 1
            self._staged_provisional = serial_of(batches, "after_batch"), self._stage_local(), queue.mark()
            if not queue.runs_behind:
                self._finish_provisional()

    def on_after_backward(self) -> None:
        """The device has the whole backward pass to do, so waiting for what was queued before it costs nothing."""
        self._finish_provisional()

    def on_train_batch_end(self) -> None:
        """The hooks that follow may change weights, even where no optimizer did."""
        if self._trainer.lightning_module.automatic_optimization and not internals.is_accumulating(self._trainer):
            self._begin_update()

    def take(self, moment: Moment) -> bool:
        """False if the state can't be recorded."""
        trainer, state, gate = self._trainer, self.state, self._gate
        serial = serial_of(trainer.fit_loop.epoch_loop.batch_progress.total.completed, moment)
        step, self._updating, self._window_open = trainer.global_step, False, False
        gate.await_pending()
        if state.changes.at_snapshot():
            state.rescan()
        if (staged := self._stage_local()) is None:
            return False
        try:
            shared = state.capture_shared(staged.state["left out"])
        except Exception as error:  # the user's `state_dict`, which stock Lightning might never have called
            self._warn(f"a step can't be recorded, so a failure may lose steps: {error!r}", topic="shared")
            gate.wait_for(state.queue.mark())
            self._record_local("snapshot", serial, staged.finish())
            return False

        def finish() -> StepSnapshot:
            self._compare_with_provisional(serial, local := staged.finish())
            return StepSnapshot(serial, step, moment, shared, self._record_local("snapshot", serial, local))

        if moment == "after_batch" and self._may_finish_later(serial):
            gate.arrive_later(state.queue.mark(), finish)
        else:
            gate.wait_for(state.queue.mark())
            gate.arrive(finish())
        self._phases.note_snapshot(serial, step)
        return True

    def _may_finish_later(self, serial: int) -> bool:
        """If this rank is killed before it does, its provisional record has to stand in."""
        if not self.state.queue.runs_behind or self._slots.sharded:
            return False
        has_provisional = self._provisional is not None and self._provisional[0] == serial
        return self._trainer.world_size == 1 or (has_provisional and bool(self._provisional_is_enough))

    def _compare_with_provisional(self, serial: int, local: dict[str, Any]) -> None:
        if self._provisional and self._provisional[0] == serial and self._provisional_is_enough is not False:
            self._provisional_is_enough = all(self._provisional[1][part] == local[part] for part in COMPARED_PARTS)

    def _finish_provisional(self) -> None:
        if self._staged_provisional:
            (serial, staged, copied), self._staged_provisional = self._staged_provisional, None
            self._gate.await_pending()
            self._gate.wait_for(copied)
            if staged:
                self._record_local("provisional", serial, local := staged.finish())
                self._provisional = (serial, local) if self.state.queue.runs_behind else None

    def _stage_local(self) -> Staged | None:
        try:
            return self._staging.stage(self.state.capture_local)
        except Exception as error:
            if self.state.queue.is_readable():  # or else the next wait raises the device's own error
                self._warn(f"a step can't be recorded, so a failure may lose steps: {error!r}", topic="local")
            return None

    def _record_local(self, kind: SlotKind, serial: int, state: dict[str, Any]) -> bytes:
        data = serialization.dumps(state)
        if state["left out"]:
            self._warn(
                f"{', '.join(state['left out'][:3])} outgrew the {CAP_BYTES >> 20} MB that a step may copy. "
                "Training is not affected, but after a resume that state will not be exact.",
                topic="cap",
            )
        self._store(kind, serial, data, self._small_shard() if kind == "snapshot" else b"")
        return data

    def _small_shard(self) -> bytes:
        if not self._slots.sharded:
            return b""
        states = [list(optimizer_shards.own_state(optimizer).values()) for optimizer in self._trainer.optimizers]
        if serialization.tensor_bytes(states) <= CAP_BYTES:
            return self.capture_shard()
        message = "the optimizer's shards are too large to copy at each step, so a killed rank costs the unsaved steps."
        self._warn(message, topic="shard")
        return b""

    def _store(self, kind: SlotKind, serial: int, data: bytes, shard: bytes) -> None:
        try:
            self._slots.write(kind, serial, data, shard)
        except OSError as error:
            self._warn(f"a resume may not be exact, since a rank's own state can't be kept: {error}", topic="slots")

    def _warn(self, message: str, *, topic: str) -> None:
        if topic not in self._warned and self._trainer.is_global_zero:
            say(message)
        self._warned.add(topic)

    def _reach(self, milestone: Milestone) -> None:
        self.state.milestones.reach(milestone)

    def _set_up_data(self, original: Callable[[], None]) -> None:
        if not internals.builds_train_loader(self._trainer):
            return original()
        self._reach("build")
        original()
        self.state.states_before_fetch = None
        if fetcher := internals.train_fetcher(
            self._trainer
        ):  # `reset` comes between making an iterator and reading ahead
            self._fetcher_patches.undo()
            self._fetcher_patches.after(fetcher, "reset", partial(self._before_fetch, fetcher))

    def _before_fetch(self, fetcher: Any) -> None:
        if fetcher.length is None and fetcher.iterator is not None:
            self.state.states_before_fetch = loader_states.capture(internals.train_loaders(self._trainer))

    def _before_early_iterator(self) -> None:
        if not self.state.milestones.replaying:
            self.state.iterated_early = True
        if self.state.iterated_early:
            self._reach("iterate")

    def _begin_epoch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        self.state.restored_states = None
        if internals.epoch_makes_iterator(self._trainer):
            self.state.iterated_early = False
            self._reach("iterate")
        self.state.fetch_offset = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        original(fetcher)
        self._reach("draw")
        self.state.milestones.begin_epoch()
        self._paused = self._new_epoch = True

    def _advance(self, original: Callable[[Any], None], fetcher: Any) -> None:
        if self._paused:
            self._resume_training()
        self._window_open = True
        self.state.restored_states = None
        self._before_fetch(fetcher)
        if internals.may_cycle(self._trainer):
            self._watch_for_cycle()
        original(fetcher)
        if self._updating and self.take("after_batch") and self.periodic:
            batches = self._trainer.fit_loop.epoch_loop.batch_progress.total.completed
            self.periodic.after_step(self._trainer.global_step, batches)

    def _watch_for_cycle(self) -> None:
        """A loader that begins anew shuffles with the random numbers of that moment."""
        milestones, iterators = self.state.milestones, internals.train_iterators(self._trainer).iterators
        batch, before, state = self._trainer.fit_loop.batch_idx + 1, iterators[:], milestones.capture()

        def check() -> None:
            if any(old is not new for old, new in zip(before, iterators, strict=True)):
                milestones.note_cycle(batch - self.state.fetch_offset, state)

        self._after_fetch = check

    def on_train_batch_start(self) -> None:
        check, self._after_fetch = self._after_fetch, None
        if check:
            check()

    def _resume_training(self) -> None:
        # A new epoch clears the gradients, unless the user manages them.
        fresh = not self._window_open or (self._new_epoch and self._trainer.lightning_module.automatic_optimization)
        self._paused = self._new_epoch = False
        self.state.rescan()
        if self._gate.last is None:  # a restart from the beginning is exact without a checkpoint
            self.state.changes.at_snapshot()
            self._record_order()
        elif fresh:
            self.take("before_batch")

    def continue_epoch(self, moment: Moment) -> None:
        """Stand where a resume has put the Trainer."""
        self._paused = self._new_epoch = False
        self.take(moment)

    def _before_bare_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(args) == 1 and kwargs.get("closure") is None:  # an optimizer that bypasses Lightning's wrapper
            self._begin_update()

    def _begin_update(self) -> None:
        """The gate: no update is queued behind a collective that has not finished, since an abort would release it."""
        state, gate = self.state, self._gate
        if self._updating or state.queue.is_capturing:
            return
        if state.host_may_run_ahead:
            gate.await_pending()
        else:
            gate.wait_for(state.queue.mark())
        if state.queue.runs_behind and nccl.has_failed():
            raise RuntimeError("An NCCL communicator was aborted or has failed, so the gradients may be garbage.")
        state.changes.at_update()
        self._stop_recording_order()
        batches = self._trainer.fit_loop.epoch_loop.batch_progress.total.completed + 1
        gate.leave(serial_of(batches, "after_batch"), state.queue.mark() if state.host_may_run_ahead else None)
        self._updating = True

    def _pause(self) -> None:
        """Validation and an epoch's last hooks may change the weights, as `WeightAveraging` does: copy them first."""
        gate, trainer = self._gate, self._trainer
        gate.await_pending()
        if gate.live and (snapshot := gate.last) is not None:
            self.keep_own_state(snapshot)
            copiers = (0, trainer.world_size - 1)
            if trainer.global_rank in copiers or self.state.size() <= SMALL_STATE_BYTES:
                with self.saving():
                    if self.periodic and trainer.world_size == 1:  # no other rank has a copy
                        self.periodic.finish(with_upload=False)
                    self.keep_copy(snapshot)
            self.before_risk()
            self.state.changes.at_pause()
            gate.leave()
        self._paused = True

    def before_risk(self) -> None:
        if self.periodic:
            self.periodic.before_risk()

    def saving(self) -> AbstractContextManager[None]:
        return self._phases.nested("checkpoint", self._phases.deadlines.of("checkpoint"))

    def keep_own_state(self, snapshot: StepSnapshot) -> None:
        if self._kept == snapshot.serial:
            return
        self._kept = snapshot.serial
        self._store("pause", snapshot.serial, snapshot.local, self.capture_shard(snapshot))
        if self.take_shard_copy:
            try:
                with self.saving(), self.state.sparing_random_numbers():
                    self.take_shard_copy(HeldState(snapshot))
            except Exception as error:
                self._warn(f"the shards can't be kept in host memory, so they can't be saved: {error!r}", topic="copy")

    def capture_shard(self, snapshot: StepSnapshot | None = None) -> bytes:
        if not self._slots.sharded:
            return b""
        state_of = self.state.optimizer_state_at(snapshot) if snapshot else optimizer_shards.own_state
        return optimizer_shards.capture(self._trainer.optimizers, state_of)

    def keep_copy(self, snapshot: StepSnapshot) -> bool:
        """Whether there is a copy of the snapshot's weights now."""
        gate = self._gate
        if gate.copied == snapshot.serial or self.take_shard_copy:
            return True
        if not gate.live or (old := gate.give_up_copy()) is None:
            return False
        memory, size, spare = tightest_memory(), self.state.size(), serialization.host_tensors(old)
        del old
        needed = 0 if spare else size * min(2, self._trainer.world_size)  # another rank may be copying too
        if size > serialization.SMALL_TENSOR_BYTES and memory.used + needed > _MOST_MEMORY * memory.limit:
            message = "host memory is too short to copy the weights, so training waits for each save."
            self._warn(message, topic="memory")
            return False
        try:
            gate.keep(self.state.copy(snapshot, spare))
        except Exception as error:
            message = f"the weights can't be copied, so a failure in validation can't be saved: {error!r}"
            self._warn(message, topic="copy")
        return gate.copied == snapshot.serial

    def _record_order(self) -> None:
        """Note the order in which gradients arrive in the first step, which DDP then builds its buckets from."""
        if self.state.ddp is None or self._trainer.world_size < 3 or self._order_hooks:
            return
        for name, weight in self._trainer.lightning_module.named_parameters():
            if weight.requires_grad:
                hook = weight.register_post_accumulate_grad_hook(lambda _, name=name: self._arrivals.setdefault(name))
                self._order_hooks.append(hook)

    def _stop_recording_order(self) -> None:
        if self._order_hooks:
            self.state.gradient_order = list(self._arrivals)
        while self._order_hooks:
            self._order_hooks.pop().remove()

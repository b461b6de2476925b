"""Reads a Trainer's state into a snapshot, and builds a Lightning checkpoint from one."""

import inspect
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_resilience._compat.torch_private import has_live_workers, no_collectives
from lightning_resilience._util import serialization
from lightning_resilience._util.memory import tightest_memory
from lightning_resilience._util.progress import note_progress
from lightning_resilience.diagnosis.stacks import is_framework
from lightning_resilience.state import loader_states, optimizer_shards, rng
from lightning_resilience.state.changes import Changes, PendingGradients
from lightning_resilience.state.data_position import Milestones, generators_of, samples_per_batch
from lightning_resilience.state.gate import HeldState, StepSnapshot
from lightning_resilience.state.host_side import HostSide
from lightning_resilience.state.model_state import ModelState, apply_to_state_dict
from lightning_resilience.state.modes import Modes
from lightning_resilience.sync.buffers import BufferSyncer
from lightning_resilience.trainer import internals
from lightning_resilience.trainer.goodput_tracker import GoodputTracker
from lightning_resilience.trainer.logger_resume import LoggerResume
from lightning_resilience.watch.device_queue import DeviceQueue, wait_for_device

if TYPE_CHECKING:
    from lightning_resilience.state.sharded_state import ShardedState

# A save hook may take this many times as long as the slowest has, before its save counts as stalled.
_HOOK_FACTOR = 3


def _overrides(callback: pl.Callback, hook: str) -> bool:
    return getattr(type(callback), hook) is not getattr(pl.Callback, hook)


def stateful_modules(trainer: pl.Trainer) -> dict[str, nn.Module]:
    """The model, and the callbacks' own modules: their metrics, or an averaged model whose buffers differ by rank."""
    model = trainer.lightning_module
    owned = {
        f"<{callback.state_key}>.{name}": value
        for callback in internals.callbacks(trainer)
        for name, value in vars(callback).items()
        if isinstance(value, nn.Module) and value is not model
    }
    return {"": model, **owned}


class TrainerState:
    def __init__(
        self,
        trainer: pl.Trainer,
        initial_seed: int,
        logger_resume: LoggerResume,
        goodput: GoodputTracker,
        queue: DeviceQueue,
        shards: "ShardedState | None",
    ) -> None:
        self.queue, self.shards = queue, shards
        self.trainer, self.logger_resume, self.goodput = trainer, logger_resume, goodput
        #: The optimizers' settings as the script gave them when the run began.
        self.optimizer_settings: list[dict[str, str]] = []
        #: The loaders' states before the last batch was read ahead. Only loaders without a length are.
        self.states_before_fetch: list[Any] | None = None
        self.restored_states: list[Any] | None = None
        #: What torch was seeded with when the Trainer call began.
        self.initial_seed = initial_seed
        self.device = trainer.strategy.root_device
        model = trainer.lightning_module
        #: Without peers no collective can hold an update up, so the host need not wait before it queues one.
        self.host_may_run_ahead = (
            queue.runs_behind and trainer.world_size == 1 and all(queue.holds(w) for _, w in self.local_weights())
        )
        self._slowest_hook = 0.0
        self.model_state = ModelState(stateful_modules(trainer))
        self.modes = Modes(model)
        self.changes = Changes(model, self.local_weights, lambda: wait_for_device(queue.mark()))
        self.gradients = PendingGradients()
        self.progress = internals.Progress(trainer)
        self.milestones = Milestones(self.device, partial(internals.train_loaders, trainer))
        #: The parameters' names in the order in which their gradients arrived in the run's first step.
        self.gradient_order: list[str] = []
        #: Whether the epoch's iterator is the one that was made along with its loader.
        self.iterated_early = True
        #: What the fetcher's count started from; not 0 after Lightning's own resume in the middle of an epoch.
        self.fetch_offset = 0
        self._stateful_callbacks = [
            callback for callback in internals.callbacks(trainer) if _overrides(callback, "state_dict")
        ]
        self._buffer_syncer: BufferSyncer | None = getattr(trainer.strategy, "_buffer_syncer", None)
        self._generators: list[torch.Generator] = []
        self._samples_per_batch: int | None = None

    @property
    def ddp(self) -> DistributedDataParallel | None:
        model = self.trainer.strategy.model
        return model if isinstance(model, DistributedDataParallel) else None

    def local_weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        return self.shards.local_weights() if self.shards else self.trainer.lightning_module.named_parameters()

    def optimizer_state_at(self, snapshot: StepSnapshot) -> Callable[[Optimizer], Any]:
        host_side = snapshot.shared["host side"]
        return host_side.state_of if host_side else optimizer_shards.own_state

    def rescan(self) -> None:
        self.model_state.rescan()
        self.modes.rescan()
        self._generators = generators_of(self._all_loaders())
        self._samples_per_batch = samples_per_batch(internals.train_loaders(self.trainer))

    def _all_loaders(self) -> list[Any]:
        return internals.train_loaders(self.trainer) + (internals.validation_loaders(self.trainer) or [])

    def capture_local(self) -> dict[str, Any]:
        """It shares nothing with the live state, since on a GPU it is written only in the next step."""
        return {
            "random numbers": rng.capture(self.device, self._generators),
            **self.model_state.capture(self.changes.changing_buffers),
            "logged values": internals.capture_logged_values(self.trainer),
            "latest values": internals.capture_latest_values(self.trainer),
            "milestones": dict(self.milestones.recorded),
            "buffer sync": self._buffer_syncer.state() if self._buffer_syncer else None,
            "initial seed": self.initial_seed,
            "loaders": self._loader_states(),
            "log": self.logger_resume.capture(),
        }

    def _loader_states(self) -> list[Any] | None:
        fetcher = internals.train_fetcher(self.trainer)
        if self.restored_states is not None:  # a loader may not show its loaded state before it is drawn from
            return self.restored_states
        if fetcher.length is None and not internals.step_takes_iterator(fetcher):
            return self.states_before_fetch
        return loader_states.capture(internals.train_loaders(self.trainer))

    def restore_local(self, state: dict[str, Any], *, own: bool) -> None:
        """Another rank's state can stand in for a lost one, but two ranks must not draw the same numbers."""
        self.rescan()
        self.model_state.restore(state, self.device)
        internals.restore_logged_values(self.trainer, state["logged values"])
        internals.restore_latest_values(self.trainer, state["latest values"])
        if self._buffer_syncer and state["buffer sync"]:
            self._buffer_syncer.load_state(state["buffer sync"])
        if own:
            rng.restore(state["random numbers"], self.device, self._generators)

    def capture_small(self) -> dict[str, Any]:
        """The state that hooks can change without an update, apart from the weights."""
        trainer = self.trainer
        return serialization.copy_small(  # type: ignore[no-any-return]
            {
                "callbacks": {c.state_key: state for c in self._stateful_callbacks if (state := c.state_dict())},
                "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
                "param_groups": [
                    [
                        {key: value for key, value in group.items() if key != "params"}
                        for group in optimizer.param_groups
                    ]
                    for optimizer in trainer.optimizers
                ],
                "precision": trainer.precision_plugin.state_dict(),
                "datamodule": trainer.datamodule.state_dict() if trainer.datamodule else {},  # type: ignore[attr-defined]
            }
        )

    def restore_small(self, small: dict[str, Any]) -> None:
        trainer = self.trainer
        for callback in self._stateful_callbacks:
            state = small["callbacks"].get(callback.state_key)
            if state and not isinstance(callback, pl.callbacks.Checkpoint | pl.callbacks.Timer):
                callback.load_state_dict(state)
        for config, state in zip(trainer.lr_scheduler_configs, small["lr_schedulers"], strict=False):
            config.scheduler.load_state_dict(state)
        for optimizer, groups in zip(trainer.optimizers, small["param_groups"], strict=False):
            for group, settings in zip(optimizer.param_groups, groups, strict=False):
                group.update(settings)
        if small["datamodule"]:
            trainer.datamodule.load_state_dict(small["datamodule"])  # type: ignore[attr-defined]

    def capture_shared(self, left_out: Collection[str]) -> dict[str, Any]:
        trainer, ddp = self.trainer, self.ddp
        fetcher, validation = internals.train_fetcher(trainer), internals.validation_loaders(trainer)
        drawn = fetcher.fetched - len(getattr(fetcher, "batches", ()))
        trained = trainer.fit_loop.epoch_loop.batch_progress.current.completed  # more, on a rank that has run out
        loop = {
            **internals.loop_extras(trainer),
            "batches_drawn": max(drawn, trained) - self.fetch_offset,
            "fetch_offset": self.fetch_offset,
            "iterated_early": self.iterated_early,
            "validation_workers": None if validation is None else [has_live_workers(loader) for loader in validation],
            "should_stop": bool(trainer.should_stop),
            "time": time.time(),
            "useful_seconds": self.goodput.useful_seconds,
            "changing": self.changes.known(),
            "saver": trainer.global_rank,
            "samples_per_batch": self._samples_per_batch,
            "optimizer_settings": self.optimizer_settings,
            "modes": self.modes.capture(),
            "gradient_order": self.gradient_order,
            "syncs_buffers_next": ddp is not None and ddp.require_forward_param_sync,
        }
        return {
            "loop": loop,
            "epoch": trainer.current_epoch,
            "progress": self.progress.capture(),
            "small": self.capture_small(),
            "mutated weights": self.changes.copy_mutated(left_out),
            "left out": left_out,
            "host side": HostSide.capture(trainer.optimizers) if self.host_may_run_ahead else None,
            "accumulating": self.gradients.at_snapshot(trainer.optimizers),
            "write counts": self.changes.write_counts(),
        }

    @contextmanager
    def assemble(self, held: HeldState) -> Iterator[tuple[dict[str, Any], list[str]]]:
        """The checkpoint of a held state, and what in it may be inexact. Runs on a thread other than training's."""
        if held.copy is not None:
            yield dict(held.copy["checkpoint"]), list(held.copy["differences"])
            return
        with self.queue.aside():
            checkpoint, differences = self._from_live_weights(held)
            fits = (self.queue.runs_behind or self.device.type != "cpu") and 2 * self.size() < tightest_memory().free
            yield serialization.copy_to_host(checkpoint) if fits else checkpoint, differences

    @contextmanager
    def sparing_random_numbers(self) -> Iterator[None]:
        """Around the save hooks that run in a healthy job."""
        random_state = rng.capture(self.device, [])
        try:
            yield
        finally:
            rng.restore(random_state, self.device, [])

    def copy(self, snapshot: StepSnapshot, spare: dict[object, list[torch.Tensor]]) -> HeldState:
        """The whole checkpoint in host memory."""
        with self.sparing_random_numbers():
            checkpoint, differences = self._from_live_weights(HeldState(snapshot))
        # These never change, and may be a whole model or data set.
        constants = {key: checkpoint.pop(key) for key in list(checkpoint) if key.endswith("hyper_parameters")}
        return HeldState(
            snapshot,
            {"checkpoint": serialization.copy_to_host(checkpoint, spare) | constants, "differences": differences},
        )

    def size(self) -> int:
        model = self.trainer.lightning_module
        states = [list(optimizer.state.values()) for optimizer in self.trainer.optimizers]
        return serialization.tensor_bytes(
            [[weight for _, weight in self.local_weights()], list(model.buffers()), states]
        )

    def _from_live_weights(self, held: HeldState) -> tuple[dict[str, Any], list[str]]:
        snapshot = held.snapshot
        trainer, shared, state_of = self.trainer, snapshot.shared, self.optimizer_state_at(snapshot)
        with no_collectives():
            state_dict = trainer.strategy.lightning_module_state_dict()
        apply_to_state_dict(serialization.loads(snapshot.local), state_dict)
        state_dict.update((name, weight) for name, weight in shared["mutated weights"].items() if name in state_dict)
        states = [
            optimizer_shards.shared_state_dict(optimizer, state_of(optimizer)) for optimizer in trainer.optimizers
        ]
        for state, groups in zip(states, serialization.copy_small(shared["small"]["param_groups"]), strict=False):
            state["param_groups"] = [live | saved for live, saved in zip(state["param_groups"], groups, strict=False)]
        return self.around_weights(held, state_dict, states)

    def around_weights(
        self, held: HeldState, state_dict: dict[str, Any], optimizer_states: list[dict[str, Any]]
    ) -> tuple[dict[str, Any], list[str]]:
        trainer, snapshot, shared = self.trainer, held.snapshot, held.snapshot.shared
        model, datamodule = trainer.lightning_module, getattr(trainer, "datamodule", None)
        small = serialization.copy_small(shared["small"])  # the hooks below may change what they are given
        checkpoint = {
            "epoch": shared["epoch"],
            "global_step": snapshot.step,
            "pytorch-lightning_version": pl.__version__,
            "state_dict": state_dict,
            "loops": self.progress.as_checkpoint_entry(shared["progress"], shared["loop"]),
            "callbacks": small["callbacks"],
            "optimizer_states": optimizer_states,
            "lr_schedulers": small["lr_schedulers"],
            **internals.hyperparameter_entries(model),
            **internals.hyperparameter_entries(datamodule),
        }
        for owner, state in ((trainer.precision_plugin, small["precision"]), (datamodule, small["datamodule"])):
            if state:
                checkpoint[type(owner).__qualname__] = state
        differences = self._run_save_hooks(checkpoint, host_is_ahead=held.host_is_ahead)
        copied = shared["mutated weights"]
        unrecorded = self.changes.unrecorded(None if held.host_is_ahead else shared["write counts"], copied)
        if held.after_abort and (torn := self.changes.saved_among({*unrecorded, *shared["left out"]} - {*copied})):
            raise RuntimeError(f"{min(torn)} may hold the output of an aborted collective")
        if unrecorded:
            more = f" and {len(unrecorded) - 1} more" if len(unrecorded) > 1 else ""
            differences.append(f"{unrecorded[0]}{more} changed after the step was finished")
        differences += [
            f"the gradients that optimizer {index} had built up are lost" for index in shared["accumulating"]
        ]
        return checkpoint, differences

    def _run_save_hooks(self, checkpoint: dict[str, Any], *, host_is_ahead: bool) -> list[str]:
        trainer, model = self.trainer, self.trainer.lightning_module
        hooks: list[tuple[Any, Callable[[dict[str, Any]], None]]] = [
            (trainer.precision_plugin, trainer.precision_plugin.on_save_checkpoint),
            *(
                (callback, partial(callback.on_save_checkpoint, trainer, model))
                for callback in internals.callbacks(trainer)
            ),
            (model, model.on_save_checkpoint),
        ]
        failures = []
        for owner, hook in hooks:
            name, began = f"{type(owner).__name__}.on_save_checkpoint", time.monotonic()
            note_progress(_HOOK_FACTOR * self._slowest_hook)
            try:
                with no_collectives():
                    hook(checkpoint)
            except Exception as error:  # weights without this hook's part are worth more than nothing
                failures.append(f"{name} could not run ({error})")
            self._slowest_hook = max(self._slowest_hook, time.monotonic() - began)
            if host_is_ahead and not is_framework(inspect.getfile(inspect.unwrap(type(owner).on_save_checkpoint))):
                failures.append(f"{name} saw a later step")
        return failures

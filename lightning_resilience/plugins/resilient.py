"""What the resilient strategies share: the built-in callback, the buffer policy, and a launcher that restarts."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import is_dataclass
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_resilience._compat.differences import sync_buffers_in_forward
from lightning_resilience._compat.torch_needs import AGENT, SHARDS
from lightning_resilience._util.console import say
from lightning_resilience._util.patches import Patches
from lightning_resilience.launch import handover, invocation
from lightning_resilience.plugins import registry  # noqa: F401 (fills the registry)
from lightning_resilience.plugins.callback import ResilienceCallback, is_enabled
from lightning_resilience.plugins.namespace import OfOneNamespace
from lightning_resilience.runs.identity import digest, without_free_options
from lightning_resilience.sync.buffer_policy import BufferSync, NamedPolicy, choose_policy
from lightning_resilience.sync.buffers import BufferSyncer
from lightning_resilience.sync.uneven import UnevenPolicy, check_policy
from lightning_resilience.trainer import internals
from lightning_resilience.trainer.ways_to_save import is_sharded
from lightning_resilience.watch import phases
from lightning_resilience.watch.lone_save import hinting_if_alone
from lightning_resilience.watch.timeouts import Timeouts, check_timeouts

_PRELOAD = [Trainer.__module__, "torch._dynamo", "torch.distributed.algorithms.ddp_comm_hooks"]


def _batch_size(batch: object) -> int | None:
    """The length of the batch's first tensor."""
    if isinstance(batch, Tensor):
        return len(batch) if batch.dim() else None
    if isinstance(batch, Mapping) or is_dataclass(batch):
        batch = list((batch if isinstance(batch, Mapping) else vars(batch)).values())
    sizes = map(_batch_size, batch) if isinstance(batch, list | tuple) else ()
    return next((size for size in sizes if size is not None), None)


class Resilient(OfOneNamespace, ParallelStrategy):
    num_nodes: int
    num_processes: int

    def _take_settings(
        self,
        timeouts: Timeouts | None,
        max_restarts: int,
        buffer_sync: NamedPolicy | BufferSync,
        uneven_batches: UnevenPolicy,
        ddp_args: dict[str, Any],
    ) -> None:
        if not isinstance(max_restarts, int) or isinstance(max_restarts, bool):
            raise TypeError(f"max_restarts must be a whole number, not {max_restarts!r}.")
        if max_restarts < 0:
            raise ValueError(f"max_restarts must be 0 or more, not {max_restarts}.")
        check_policy(uneven_batches)
        self._buffer_policy = choose_policy(buffer_sync, ddp_args)
        self._syncs_buffers_itself = self._buffer_policy != "never"
        self._buffer_syncer: BufferSyncer | None = None
        self._hooked_loop: object = None
        self._uneven_batches = uneven_batches
        self._resilience_timeouts = check_timeouts(timeouts)
        self._max_restarts = max_restarts

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_hooked_loop": None}  # a pickled loop has lost our hooks

    def setup(self, trainer: Trainer) -> None:
        self._hook_into_loops(trainer)
        super().setup(trainer)
        is_wrapped = is_sharded(trainer) and trainer.state.fn == "fit"
        if isinstance(self.model, DistributedDataParallel):
            is_wrapped = True
            sync_buffers_in_forward(self.model, not self._syncs_buffers_itself and self._buffer_policy != "never")
        if self._syncs_buffers_itself and is_wrapped and self.world_size > 1:
            ignored = getattr(self.model, "parameters_to_ignore", ())
            self._buffer_syncer = BufferSyncer(trainer.lightning_module, self._buffer_policy, ignored, self.root_device)
            if is_sharded(trainer):  # DDP does that itself
                self._buffer_syncer.make_equal()

    def _hook_into_loops(self, trainer: Trainer) -> None:
        """Once, and under the wrappers that each Trainer call puts on and takes off again."""
        if trainer.fit_loop is not self._hooked_loop:
            self._hooked_loop = trainer.fit_loop
            # After the evaluation's first hooks, which may have swapped an averaged model in.
            Patches().after(trainer.fit_loop.epoch_loop.val_loop, "on_run_start", self._before_evaluation)
            Patches().before(trainer.fit_loop, "on_advance_end", self._at_epochs_end)

    def _before_evaluation(self) -> None:
        if self._buffer_syncer:
            self._buffer_syncer.before_evaluation()

    def _at_epochs_end(self) -> None:
        if self._buffer_syncer:
            self._buffer_syncer.at_epochs_end()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if (syncer := self._buffer_syncer) is None:
            return super().training_step(*args, **kwargs)
        syncer.before_training_step(_batch_size(args[0]))
        with syncer.watching_forward():
            output = super().training_step(*args, **kwargs)
        syncer.after_forward(all_reduce_follows=bool(getattr(self.model, "require_forward_param_sync", True)))
        return output

    def barrier(self, name: str | None = None) -> None:
        unwatched_save = name == "Trainer.save_checkpoint" and not phases.is_watching() and is_enabled()
        with hinting_if_alone(self.global_rank) if unwatched_save else nullcontext():
            super().barrier(name)  # type: ignore[safe-super]

    def teardown(self) -> None:
        self._buffer_syncer = None
        super().teardown()

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        internals.ensure_launcher(self)
        Patches().around(self.launcher, "launch", self._launch)

    def _launch(self, original: Callable[..., Any], /, *args: Any, trainer: Trainer, **kwargs: Any) -> Any:
        self._prepare(trainer)
        return original(*args, trainer=trainer, **kwargs)

    def _prepare(self, trainer: Trainer) -> None:
        """Before any rank is launched: add the callback, check the settings, and hand over to the agent."""
        if not is_enabled():
            return
        internals.check_private_names(speaks=False)
        if not any(isinstance(callback, ResilienceCallback) for callback in internals.callbacks(trainer)):
            internals.callbacks(trainer).insert(0, ResilienceCallback())
        assert self.cluster_environment is not None
        if self.cluster_environment.creates_processes_externally:
            return
        callback = next(found for found in internals.callbacks(trainer) if isinstance(found, ResilienceCallback))
        settings = callback._settings_for(trainer)
        command = [without_free_options(invocation.command()), os.environ.get("SLURM_ARRAY_TASK_ID"), self.node_rank]
        seeds_file = settings.root(trainer).path / f".seeds-{digest(command)}"
        if not self._max_restarts or getattr(trainer, "fast_dev_run", False):
            return
        if self.num_nodes > 1 and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            obstacle: str | None = "a job on several nodes needs MASTER_ADDR and MASTER_PORT"
        elif (method := internals.start_method(self)) != "popen":
            obstacle = f"start_method={method!r} has a launcher of its own"
        else:
            obstacle = handover.obstacle() or (None if AGENT.are_met else AGENT.shortfall)
        if obstacle is None:
            extra = [internals.__name__.replace("internals", "sharded_checkpoints")] * (
                is_sharded(trainer) and SHARDS.are_met
            )
            ours = extra + [name for name in sys.modules if name.startswith("lightning_resilience.")]
            handover.hand_over(
                self.num_processes,
                self._max_restarts,
                _PRELOAD + ours,
                str(seeds_file) if settings.resume else None,
                self.num_nodes,
                self.node_rank,
            )
        if self.node_rank == 0:
            say(f"a failure will be named and saved, but not restarted: {obstacle}.")

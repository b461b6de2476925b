"""`ResilientDDP`: DDP with the callback built in, and a launcher that restarts the job."""

import os
import sys
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

from lightning_resilience.checkpoint.identity import digest
from lightning_resilience.console import say
from lightning_resilience.launch import handover, invocation
from lightning_resilience.patches import Patches
from lightning_resilience.plugins import internals
from lightning_resilience.plugins.callback import ResilienceCallback, is_enabled
from lightning_resilience.sync.uneven import UnevenPolicy, check_policy
from lightning_resilience.watch.timeouts import Timeouts, check_timeouts

_PRELOAD = ["lightning.pytorch", "torch._dynamo", "torch.distributed.algorithms.ddp_comm_hooks"]


class ResilientDDP(DDPStrategy):
    """DDP that survives a failed rank: it names the rank, saves, restarts the job and resumes it exactly.

    Under plain `python train.py` the script is started again on every rank, so the code before the first Trainer
    call runs once more than with stock DDP.

    Args:
        timeouts: The deadlines that you want to choose yourself.
        max_restarts: How many restarts in a row may make no progress. 0 starts no agent. Under torchrun, its
            `--max-restarts` counts instead.
        uneven_batches: What happens when ranks have different numbers of training batches: "stop" ends the epoch
            with the shortest, and "raise" fails at once.
        **ddp_args: Passed to `DDPStrategy`.
    """

    def __init__(
        self,
        *,
        timeouts: Timeouts | None = None,
        max_restarts: int = 3,
        uneven_batches: UnevenPolicy = "stop",
        **ddp_args: Any,
    ) -> None:
        if not isinstance(max_restarts, int) or isinstance(max_restarts, bool):
            raise TypeError(f"max_restarts must be a whole number, not {max_restarts!r}.")
        if max_restarts < 0:
            raise ValueError(f"max_restarts must be 0 or more, not {max_restarts}.")
        check_policy(uneven_batches)
        super().__init__(**ddp_args)
        self._uneven_batches = uneven_batches
        self._resilience_timeouts = check_timeouts(timeouts)
        self._max_restarts = max_restarts

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        Patches().around(self.launcher, "launch", self._launch)

    def _launch(self, original: Callable[..., Any], /, *args: Any, trainer: Trainer, **kwargs: Any) -> Any:
        self._prepare(trainer)
        return original(*args, trainer=trainer, **kwargs)

    def _prepare(self, trainer: Trainer) -> None:
        """Before any rank is launched: add the callback, check the settings, and hand over to the agent."""
        if not is_enabled():
            return
        if not any(isinstance(callback, ResilienceCallback) for callback in internals.callbacks(trainer)):
            internals.callbacks(trainer).insert(0, ResilienceCallback())
        assert self.cluster_environment is not None
        if self.cluster_environment.creates_processes_externally:
            return
        callback = next(found for found in internals.callbacks(trainer) if isinstance(found, ResilienceCallback))
        settings = callback._settings_for(trainer)
        seeds_file = (
            settings.root(trainer) / f".seeds-{digest([invocation.command(), os.environ.get('SLURM_ARRAY_TASK_ID')])}"
        )
        if not self._max_restarts or getattr(trainer, "fast_dev_run", False):
            return
        if self.num_nodes > 1:
            obstacle: str | None = "a job on several nodes needs torchrun --max-restarts for that"
        elif self._start_method != "popen":
            obstacle = f"start_method={self._start_method!r} has a launcher of its own"
        else:
            obstacle = handover.obstacle()
        if obstacle is None:
            ours = [name for name in sys.modules if name.startswith("lightning_resilience.")]
            handover.hand_over(
                self.num_processes, self._max_restarts, _PRELOAD + ours, str(seeds_file) if settings.resume else None
            )
        if self.node_rank == 0:
            say(f"a failure will be named and saved, but not restarted: {obstacle}.")

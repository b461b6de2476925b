"""`ResilientDDP`."""

from typing import Any

from lightning.pytorch.strategies import DDPStrategy

from lightning_resilience.plugins.callback import is_enabled
from lightning_resilience.plugins.resilient import Resilient
from lightning_resilience.sync.buffer_policy import BufferSync, NamedPolicy
from lightning_resilience.sync.uneven import UnevenPolicy
from lightning_resilience.watch.timeouts import Timeouts


class ResilientDDP(Resilient, DDPStrategy):
    """DDP that survives a failed rank: it names the rank, saves, restarts the job and resumes it exactly.

    Under plain `python train.py` the script is started again on every rank, so the code before the first Trainer
    call runs once more than with stock DDP.

    Args:
        timeouts: The deadlines that you want to choose yourself.
        max_restarts: How many restarts in a row may make no progress. 0 starts no agent. Under torchrun, its
            `--max-restarts` counts instead.
        buffer_sync: How buffers are kept equal across ranks: "auto", "every_step", "before_eval", "never" or a
            `BufferSync`.
        uneven_batches: What happens when ranks have different numbers of training batches: "stop" ends the epoch
            with the shortest, "join" goes on to the longest, and "raise" fails at once.
        broadcast_buffers: DDP's own flag. True means `buffer_sync="every_step"`, and False "never".
        **ddp_args: Passed to `DDPStrategy`.
    """

    def __init__(
        self,
        *,
        timeouts: Timeouts | None = None,
        max_restarts: int = 3,
        buffer_sync: NamedPolicy | BufferSync = "auto",
        uneven_batches: UnevenPolicy = "stop",
        broadcast_buffers: bool | None = None,
        **ddp_args: Any,
    ) -> None:
        ddp_args["broadcast_buffers"] = broadcast_buffers  # named, or LightningCLI would pass an older torch's True
        self._take_settings(timeouts, max_restarts, buffer_sync, uneven_batches, ddp_args)
        if uneven_batches == "join" and (ddp_args.get("static_graph") or "process_group" in ddp_args):
            raise ValueError("uneven_batches='join' works with neither static_graph nor process_group. Use 'stop'.")
        # Its collectives are on the default group, where DDP may have been given another.
        self._syncs_buffers_itself = "process_group" not in ddp_args and (is_enabled() or self._buffer_policy != "auto")
        super().__init__(**ddp_args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._ddp_kwargs.pop("forward_sync_buffers", None)  # 0.1.0 passed it, and older versions of torch refuse it

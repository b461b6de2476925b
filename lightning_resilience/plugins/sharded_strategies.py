"""`ResilientFSDP` and `ResilientModelParallel`."""

from typing import Any

import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.optim import Optimizer

from lightning_resilience.plugins.resilient import Resilient
from lightning_resilience.sync.buffer_policy import BufferSync, NamedPolicy
from lightning_resilience.sync.uneven import UnevenPolicy
from lightning_resilience.trainer import internals
from lightning_resilience.watch.timeouts import Timeouts


class ResilientFSDP(Resilient, FSDPStrategy):
    """`FSDPStrategy` with all that `ResilientDDP` adds, and with its arguments. It also trains on CPUs.

    As in stock FSDP, buffers are not synced unless `buffer_sync` says so.
    """

    def __init__(
        self,
        *,
        timeouts: Timeouts | None = None,
        max_restarts: int = 3,
        buffer_sync: NamedPolicy | BufferSync = "never",
        uneven_batches: UnevenPolicy = "stop",
        **fsdp_args: Any,
    ) -> None:
        self._take_settings(timeouts, max_restarts, buffer_sync, uneven_batches, {})
        super().__init__(**fsdp_args)

    def setup_environment(self) -> None:
        with internals.fsdp_on(self.root_device):
            super().setup_environment()

    def _setup_model(self, model: nn.Module) -> nn.Module:
        with internals.fsdp_on(self.root_device):
            return super()._setup_model(model)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        with internals.fsdp_on(self.root_device):
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, torch.Tensor]:
        with internals.fsdp_on(self.root_device):
            return super().optimizer_state(optimizer)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with internals.fsdp_on(self.root_device):
            return super().load_checkpoint(*args, **kwargs)


class ResilientModelParallel(Resilient, ModelParallelStrategy):
    """`ModelParallelStrategy` (FSDP2, tensor parallelism) with all that `ResilientDDP` adds, and with its arguments."""

    def __init__(
        self,
        *,
        timeouts: Timeouts | None = None,
        max_restarts: int = 3,
        buffer_sync: NamedPolicy | BufferSync = "never",
        uneven_batches: UnevenPolicy = "stop",
        **strategy_args: Any,
    ) -> None:
        self._take_settings(timeouts, max_restarts, buffer_sync, uneven_batches, {})
        super().__init__(**strategy_args)

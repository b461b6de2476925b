"""`ResilientFSDP` and `ResilientModelParallel`, for `pytorch_lightning`."""

from pytorch_lightning.strategies import FSDPStrategy, ModelParallelStrategy

from lightning_resilience.plugins.registry import register
from lightning_resilience.plugins.strategy_mixins import FSDPMixin, ShardedMixin
from lightning_resilience.pytorch_lightning.plugins.callback import ResilienceCallback

register("pytorch_lightning")


class ResilientFSDP(FSDPMixin, FSDPStrategy):
    """`FSDPStrategy` with all that `ResilientDDP` adds. It also trains on CPUs."""

    _callback_class = ResilienceCallback


class ResilientModelParallel(ShardedMixin, ModelParallelStrategy):
    """`ModelParallelStrategy` (FSDP2, tensor parallelism) with all that `ResilientDDP` adds."""

    _callback_class = ResilienceCallback

"""`ResilientFSDP` and `ResilientModelParallel`, for `lightning.pytorch`."""

from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

from lightning_resilience.plugins.callback import ResilienceCallback
from lightning_resilience.plugins.registry import register
from lightning_resilience.plugins.strategy_mixins import FSDPMixin, ShardedMixin

register("lightning.pytorch")


class ResilientFSDP(FSDPMixin, FSDPStrategy):
    """`FSDPStrategy` with all that `ResilientDDP` adds. It also trains on CPUs."""

    _callback_class = ResilienceCallback


class ResilientModelParallel(ShardedMixin, ModelParallelStrategy):
    """`ModelParallelStrategy` (FSDP2, tensor parallelism) with all that `ResilientDDP` adds."""

    _callback_class = ResilienceCallback

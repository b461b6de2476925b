"""`ResilientDDP`, for `pytorch_lightning`."""

from pytorch_lightning.strategies import DDPStrategy

from lightning_resilience.plugins.registry import register
from lightning_resilience.plugins.strategy_mixins import DDPMixin
from lightning_resilience.pytorch_lightning.plugins.callback import ResilienceCallback

register("pytorch_lightning")


class ResilientDDP(DDPMixin, DDPStrategy):
    """DDP that survives a failed rank: it names the rank, saves, restarts the job and resumes it exactly."""

    _callback_class = ResilienceCallback

"""`ResilientDDP`, for `lightning.pytorch`."""

from lightning.pytorch.strategies import DDPStrategy

from lightning_resilience.plugins.callback import ResilienceCallback
from lightning_resilience.plugins.registry import register
from lightning_resilience.plugins.strategy_mixins import DDPMixin

register("lightning.pytorch")


class ResilientDDP(DDPMixin, DDPStrategy):
    """DDP that survives a failed rank: it names the rank, saves, restarts the job and resumes it exactly.

    Under plain `python train.py` the script is started again on every rank, so the code before the first Trainer
    call runs once more than with stock DDP.
    """

    _callback_class = ResilienceCallback

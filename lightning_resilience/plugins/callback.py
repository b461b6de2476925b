"""`ResilienceCallback`, for `lightning.pytorch`."""

from lightning.pytorch import Callback

from lightning_resilience.plugins.callback_mixin import CallbackMixin
from lightning_resilience.trainer import internals

internals.look_up_private_names("lightning.pytorch")


class ResilienceCallback(CallbackMixin, Callback):
    """Names the rank that failed, saves the current step, and resumes it exactly.

    It restarts nothing by itself: that takes `ResilientDDP` or `torchrun --max-restarts`. Without either the job
    saves and exits non-zero, and the same command resumes it.
    """

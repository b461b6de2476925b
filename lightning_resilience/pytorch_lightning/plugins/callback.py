"""`ResilienceCallback`, for `pytorch_lightning`."""

from pytorch_lightning import Callback

from lightning_resilience.plugins.callback_mixin import CallbackMixin
from lightning_resilience.trainer import internals

internals.look_up_private_names("pytorch_lightning")


class ResilienceCallback(CallbackMixin, Callback):
    """Names the rank that failed, saves the current step, and resumes it exactly."""

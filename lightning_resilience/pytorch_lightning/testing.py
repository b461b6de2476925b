"""Rehearse a failure before it happens for real, with `pytorch_lightning`."""

from pytorch_lightning import Callback

from lightning_resilience.plugins.testing import FaultInjectorMixin, InjectedFault

__all__ = ["FaultInjector", "InjectedFault"]


class FaultInjector(FaultInjectorMixin, Callback):
    """Makes one rank fail at a chosen step."""

"""Every use of Lightning's private attributes."""

from lightning_resilience.trainer.internals.logged import *  # noqa: F403
from lightning_resilience.trainer.internals.loggers import *  # noqa: F403
from lightning_resilience.trainer.internals.loops import *  # noqa: F403
from lightning_resilience.trainer.internals.needs import *  # noqa: F403
from lightning_resilience.trainer.internals.strategies import *  # noqa: F403

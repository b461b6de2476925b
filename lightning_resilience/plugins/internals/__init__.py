"""Every use of Lightning's private attributes."""

from lightning_resilience.plugins.internals.logged import *  # noqa: F403
from lightning_resilience.plugins.internals.loggers import *  # noqa: F403
from lightning_resilience.plugins.internals.loops import *  # noqa: F403
from lightning_resilience.plugins.internals.needs import *  # noqa: F403
from lightning_resilience.plugins.internals.strategies import *  # noqa: F403

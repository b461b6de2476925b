"""Keeps distributed PyTorch Lightning training alive."""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_resilience.launch import invocation as _invocation  # noqa: F401 (notes how the script was started)

if TYPE_CHECKING:
    from lightning_resilience.plugins.callback import ResilienceCallback
    from lightning_resilience.plugins.strategy import ResilientDDP
    from lightning_resilience.watch.phases import phase
    from lightning_resilience.watch.timeouts import Timeouts

__all__ = ["ResilienceCallback", "ResilientDDP", "Timeouts", "phase"]
__version__ = "0.1.0"

# Imported on first use, so that the parts that need no torch load without it.
_HOMES = {
    "ResilienceCallback": "plugins.callback",
    "ResilientDDP": "plugins.strategy",
    "Timeouts": "watch.timeouts",
    "phase": "watch.phases",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

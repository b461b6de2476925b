"""The same names as `lightning_resilience`, for scripts that `import pytorch_lightning`."""

import importlib
import sys
from typing import Any

import lightning_resilience
from lightning_resilience.pytorch_lightning.twins import TwinFinder, twin_of

__all__ = lightning_resilience.__all__
__version__ = lightning_resilience.__version__

sys.meta_path.insert(0, TwinFinder())
if "pytorch_lightning.strategies" in sys.modules:
    importlib.import_module(f"{__name__}.plugins.registry")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(twin_of(f"lightning_resilience.{lightning_resilience._HOMES[name]}")), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

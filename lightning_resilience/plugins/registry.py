"""Puts the strategies into Lightning's registry, for `Trainer(strategy="resilient_ddp")`."""

import importlib
import sys
from functools import partial
from typing import Any

from lightning_resilience.trainer.namespace import PACKAGES

_DDP = "strategy", "ResilientDDP"
_ENTRIES: dict[str, tuple[tuple[str, str], dict[str, Any]]] = {
    "resilient_ddp": (_DDP, {}),
    "resilient_ddp_find_unused_parameters_true": (_DDP, {"find_unused_parameters": True}),
    "resilient_ddp_find_unused_parameters_false": (_DDP, {"find_unused_parameters": False}),
    "resilient_ddp_spawn": (_DDP, {"start_method": "spawn"}),
    "resilient_ddp_notebook": (_DDP, {"start_method": "fork"}),
    "resilient_fsdp": (("sharded_strategies", "ResilientFSDP"), {}),
    "resilient_model_parallel": (("sharded_strategies", "ResilientModelParallel"), {}),
}


def _make(module: str, name: str, /, **arguments: Any) -> Any:
    """Imported only now, so that a script that names no strategy pays nothing."""
    return getattr(importlib.import_module(module), name)(**arguments)


def register(namespace: str) -> None:
    registry = sys.modules[f"{namespace}.strategies"].StrategyRegistry
    for key, ((module, name), arguments) in _ENTRIES.items():
        make = partial(_make, f"{PACKAGES[namespace]}.plugins.{module}", name)
        registry.register(key, make, name, override=True, **arguments)

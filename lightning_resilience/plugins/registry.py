"""Puts the strategies into Lightning's registry, for `Trainer(strategy="resilient_ddp")`."""

import importlib
from functools import partial
from typing import Any

from lightning.pytorch.strategies import StrategyRegistry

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
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)(**arguments)


for _name, (_home, _arguments) in _ENTRIES.items():
    StrategyRegistry.register(_name, partial(_make, *_home), _home[1], override=True, **_arguments)

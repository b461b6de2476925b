"""Hydra makes a new output folder each time that a script runs, and may change into it."""

import sys
from typing import Any


def _settings() -> Any:
    module = sys.modules.get("hydra.core.hydra_config")
    return module.HydraConfig.get() if module and module.HydraConfig.initialized() else None


def launch_directory() -> str | None:
    return str(settings.runtime.cwd) if (settings := _settings()) else None


def overrides() -> list[str]:
    """The arguments that keep every rank, in each attempt, in the folder that the job began with."""
    if (settings := _settings()) is None:
        return []
    key = "sweep" if settings.mode.name == "MULTIRUN" else "run"
    folder = str(settings.sweep.dir if key == "sweep" else settings.runtime.output_dir).replace('"', '\\"')
    return [f'hydra.{key}.dir="{folder}"']

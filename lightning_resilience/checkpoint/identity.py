"""Names a run, so that the same command finds it again and no other experiment does."""

import dataclasses
import hashlib
import json
import os
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path, PurePath

from torch import nn
from torch.nn.parameter import is_lazy

_RUN_NAME = re.compile(r"\w[\w.=+-]{0,127}")
_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


def check_run_name(name: object) -> None:
    if name is not None and not (isinstance(name, str) and _RUN_NAME.fullmatch(name)):
        raise ValueError(f"run_name names a folder: use up to 128 letters, digits and '_.=+-', not {name!r}.")


def name_run(command: Sequence[str], call: str, model: nn.Module, settings: object) -> str:
    """The script's name and a digest of everything that tells this Trainer call from another."""
    shapes = {name: None if is_lazy(weight) else list(weight.shape) for name, weight in model.named_parameters()}
    facts = [command, call, type(model).__qualname__, shapes, _stable(settings), os.environ.get("SLURM_ARRAY_TASK_ID")]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:10]
    return f"{re.sub(r'[^A-Za-z0-9_.]+', '_', Path(command[0]).name.removesuffix('.py'))[:64]}-{digest}"


def _stable(value: object) -> object:
    """A form that is the same in every process: no addresses, and no order that depends on hashing."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, PurePath | Enum):
        return str(value)
    if isinstance(value, Mapping):
        return {str(_stable(key)): _stable(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(str(_stable(item)) for item in value)
    if isinstance(value, list | tuple):
        return [_stable(item) for item in value]
    if isinstance(value, Namespace):
        return _stable(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _stable(getattr(value, field.name, None)) for field in dataclasses.fields(value)}
    return _ADDRESS.sub("", repr(value))

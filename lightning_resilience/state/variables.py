"""The globals and the closures' variables that the methods of a script's classes use."""

import builtins
import dis
from collections.abc import Iterable
from contextlib import suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from lightning_resilience.diagnosis.stacks import is_framework, is_installed

_DEEPEST_CALL = 3


class Variables:
    """Stands for them as one object, with each as an attribute. Those of installed libraries are left alone."""

    def __init__(self, kinds: Iterable[type]) -> None:
        self._homes: dict[str, CellType | dict[str, Any]] = {}
        self._seen: set[FunctionType] = set()
        for base in dict.fromkeys(base for kind in kinds for base in kind.__mro__):
            for member in vars(base).values():
                self._add_function(member, 0)

    def read(self) -> dict[str, Any]:
        found = {}
        for name, home in self._homes.items():
            try:  # `suppress` would cost more than the read
                found[name] = home[name.rstrip("'")] if isinstance(home, dict) else home.cell_contents
            except (KeyError, ValueError):  # it is not set now
                continue
        return found

    def write(self, name: str, value: object) -> None:
        if isinstance(home := self._homes.get(name), dict):
            home[name.rstrip("'")] = value
        elif home is not None:
            home.cell_contents = value

    def _add_function(self, function: object, depth: int) -> None:
        if not isinstance(function, FunctionType) or function in self._seen or depth > _DEEPEST_CALL:
            return
        self._seen.add(function)
        self._add_function(getattr(function, "__wrapped__", None), depth)
        if is_installed(file := function.__code__.co_filename) or is_framework(file):
            return
        homes: dict[str, CellType | dict[str, Any]] = dict.fromkeys(
            _globals_of(function.__code__), function.__globals__
        )
        homes.update(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name, home in homes.items():
            value = None
            with suppress(ValueError):  # an empty cell
                value = home.get(name) if isinstance(home, dict) else home.cell_contents
            if isinstance(value, FunctionType):
                self._add_function(value, depth + 1)
            elif not isinstance(value, type | ModuleType) and not hasattr(builtins, name):
                while self._homes.setdefault(name, home) is not home:
                    name += "'"  # another variable of that name


def _globals_of(code: CodeType) -> list[str]:
    names = [step.argval for step in dis.get_instructions(code) if "GLOBAL" in step.opname]
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return names + [name for found in inner for name in _globals_of(found)]

"""Where in the user's script a Trainer call is made, which is how a restart recognises it.

Counting calls would not do: a script may skip the folds or the stages that it has finished.
"""

import ast
import functools
import sys
import traceback
from pathlib import PurePath
from typing import NamedTuple

from lightning_resilience.diagnosis.source import syntax_tree
from lightning_resilience.diagnosis.stacks import is_framework

_MOST_ITEMS = 20


class CallSite(NamedTuple):
    """The user's lines on the stack."""

    lines: list[tuple[str, int]]
    #: The variables of the `for` loops around the call, such as `fold`, where they hold simple values.
    loop_values: list[tuple[str, object]]


def find_call_site() -> CallSite:
    site = CallSite([], [])
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if not is_framework(file):
            site.lines.append((file, line))
            names = [name for first, last, name in _loop_variables(file) if first <= line <= last]
            variables = frame.f_locals if names else {}
            site.loop_values.extend((name, variables[name]) for name in names if _is_simple(variables.get(name, frame)))
    return site


@functools.cache
def _loop_variables(file: str) -> list[tuple[int, int, str]]:
    found = []
    for node in ast.walk(syntax_tree(file)):
        if isinstance(node, ast.For | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            targets = [node.target] if isinstance(node, ast.For) else [loop.target for loop in node.generators]
            names = [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]
            found += [(node.lineno, node.end_lineno or node.lineno, name) for name in names]
    return found


def _is_simple(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return len(value) <= _MOST_ITEMS and all(map(_is_simple, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bool | int | float | str | PurePath | None)

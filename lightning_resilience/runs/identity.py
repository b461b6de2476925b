"""Names a run, so that the same command finds it again and no other experiment does."""

import ast
import dataclasses
import functools
import hashlib
import json
import os
import re
import sys
import traceback
from argparse import Namespace
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path, PurePath
from typing import NamedTuple

from torch import nn
from torch.nn.parameter import is_lazy

from lightning_resilience._util.this_process import PROCESS
from lightning_resilience.diagnosis.source import syntax_tree
from lightning_resilience.diagnosis.stacks import is_framework

_RUN_NAME = re.compile(r"\w[\w.=+-]{0,127}")
_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")
_VOLATILE = re.compile(
    r"tmp\w{8}"  # a temporary folder
    r"|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"  # a UUID
    r"|(?<![\d.])(\d{10,}(\.\d+)?|\d{6}(\d\d)?(?=[-_T]\d{4})[-_T]\d{4,6}|20\d{6})(?![\de])"  # a time as one number
    r"|\d+([-_:/ T]\d\d){2,}([.-]\d+)?"  # a time with separators
    r"|(?<![0-9a-z.])(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{8,}(?![0-9a-z])"  # a random id
)

# Options for the world size and the length of a run, which may change when it is resumed.
_FREE_OPTION = re.compile(
    r"(?:-{1,2}|\+{0,2})(?:[\w-]+\.)*(?:devices|(?:(?:num|n)[-_]?)?(?:gpus|devices|nodes|epochs)|world[-_]size"
    r"|nproc(?:[-_]per[-_]node)?|num[-_]processes|local[-_]rank|(?:max|min)[-_](?:epochs|steps|time))"
)
_MOST_ITEMS = 20


class CallSite(NamedTuple):
    """The user's lines on the stack."""

    lines: list[tuple[str, int]]
    #: The variables of the `for` loops around the call, such as `fold`, where they hold simple values.
    loop_values: list[tuple[str, object]]


def find_call_site() -> CallSite:
    """Counting calls would not do: a script may skip the folds or the stages that it has finished."""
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


def check_run_name(name: object) -> None:
    if name is not None and not (isinstance(name, str) and _RUN_NAME.fullmatch(name)):
        raise ValueError(f"run_name names a folder: use up to 128 letters, digits and '_.=+-', not {name!r}.")


class Identity(NamedTuple):
    """Three digests of a Trainer call, from the most particular to the least."""

    #: Of the run's folder. It is the same when the same command is run again, even after an edit to the script.
    name: str
    #: The same in each attempt of one job, even where settings hold a timestamp or a random id.
    pin: str
    #: The same for calls from one place, whatever their settings.
    site: str


def without_free_options(command: Sequence[str]) -> list[str]:
    kept, skips_values = list(command[:1]), 0
    for argument in command[1:]:
        name, equals, _ = argument.partition("=")
        if _FREE_OPTION.fullmatch(name) and (equals or name.startswith("-")):
            skips_values = 0 if equals else 1
        elif skips_values == 1 and not argument.startswith("--"):
            skips_values = 2
        elif not (skips_values and argument.isdigit()):  # as in `--devices 0 1`
            kept.append(argument)
            skips_values = 0
    return kept


def identify(
    command: Sequence[str],
    kind: str,
    site: CallSite,
    model: nn.Module,
    settings: object,
    run_name: str | None,
    start: str | None = None,
) -> Identity:
    """Call it once for each Trainer call: calls that are alike in everything are told apart by their order.

    `start` is the `ckpt_path`. A restart overlooks it, since a script may pass a `last.ckpt` only once that exists.
    """
    shapes = {name: None if is_lazy(weight) else list(weight.shape) for name, weight in model.named_parameters()}
    facts = run_name or [
        without_free_options(command),
        type(model).__qualname__,
        shapes,
        settings,
        os.environ.get("SLURM_ARRAY_TASK_ID"),
    ]
    which = [kind, site.loop_values, _count([kind, site.loop_values, facts, run_name or start])]
    if run_name is None:
        script = re.sub(r"[^A-Za-z0-9_.]+", "_", Path(command[0]).name.removesuffix(".py"))[:64]
        name = f"{script}-{digest([facts, start, which])}"
    else:
        name = run_name if which == ["fit", [], 1] else f"{run_name}.{digest(which)}"
    steady = [kind, site, _VOLATILE.sub("*", json.dumps(_stable(facts), sort_keys=True))]
    return Identity(name, digest([steady, _count(steady)]), digest([kind, site]))


def digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(_stable(facts), sort_keys=True).encode()).hexdigest()[:10]


def _count(facts: object) -> int:
    PROCESS.calls_alike[key := digest(facts)] += 1
    return PROCESS.calls_alike[key]


def _stable(value: object) -> object:
    """A form that is the same in every process: no addresses, and no order that depends on hashing."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, PurePath | Enum):
        return str(value)
    if isinstance(value, Mapping):
        return {str(_stable(key)): _stable(item) for key, item in value.items() if not _FREE_OPTION.fullmatch(str(key))}
    if isinstance(value, set | frozenset):
        return sorted(str(_stable(item)) for item in value)
    if isinstance(value, list | tuple):
        return [_stable(item) for item in value]
    if isinstance(value, Namespace):
        return _stable(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _stable({field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)})
    return _ADDRESS.sub("", repr(value))

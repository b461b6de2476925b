"""Replaces the process that called `fit` with the agent, which then runs the script on every rank."""

import gc
import json
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from lightning_resilience._util.console import flush_console
from lightning_resilience._util.this_process import PROCESS
from lightning_resilience.launch import invocation
from lightning_resilience.sync import head_start

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1])['import_path']; "
    "from lightning_resilience.launch.agent import main; main(sys.argv[1])"
)


class Job(NamedTuple):
    """All that the agent needs to run the script."""

    kind: str
    program: str
    arguments: list[str]
    import_path: list[str]
    #: On this node.
    ranks: int
    max_restarts: int
    #: What the agent imports once, so that no restart has to.
    preload: list[str]
    seeds_file: str | None
    #: The processes that the script has started so far.
    children: list[int]
    nodes: int = 1
    node: int = 0
    #: For the script, but no part of what names its run.
    added_arguments: Sequence[str] = ()


def obstacle() -> str | None:
    """Why the script can't be handed over and run again, if it can't."""
    if sys.platform != "linux":
        return "the agent needs Linux"
    if invocation.main_program() is None:
        return "this is not a script that can be run again"
    if threading.current_thread() is not threading.main_thread() or multiprocessing.parent_process():
        return "the Trainer is not running in the script's main thread and process"
    if sys.gettrace() is not None or "pydevd" in sys.modules or "_pytest" in sys.modules:
        return "the script is running under a debugger or a test runner"
    return None


def hand_over(
    ranks: int, max_restarts: int, preload: list[str], seeds_file: str | None, nodes: int, node: int
) -> NoReturn:
    """`exec` keeps the pid, the terminal and the environment, and frees the model and the data."""
    program = invocation.main_program()
    assert program is not None
    started = [found for found in gc.get_objects() if issubclass(type(found), subprocess.Popen)]
    children = [child.pid for child in started if getattr(child, "pid", None) and child.poll() is None]
    job = Job(
        *program,
        PROCESS.arguments,
        [str(entry) for entry in PROCESS.import_path],
        ranks,
        max_restarts,
        preload,
        seeds_file,
        children,
        nodes,
        node,
        invocation.hydra_overrides(),
    )
    head_start.discard()
    for child in multiprocessing.active_children():  # loader workers and pools hold copies of the data
        child.terminate()
        child.join(5)
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    unbuffered = ["-u"] if getattr(sys.__stdout__, "write_through", False) else []
    flush_console()
    os.chdir(invocation.directory())
    os.execv(sys.executable, [sys.executable, *flags, *unbuffered, "-c", _BOOTSTRAP, json.dumps(job._asdict())])

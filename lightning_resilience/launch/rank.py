"""Makes a forked process look like a freshly started `python train.py`, and runs the script in it."""

import importlib.util
import os
import random
import signal
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_resilience._util.this_process import PROCESS
from lightning_resilience.launch.agent_launcher import AgentLauncher
from lightning_resilience.launch.handover import Job
from lightning_resilience.launch.signals import interrupt_once

# These modules read the rank from the environment when the agent imported them.
_RANK_ZERO_MODULES = ("lightning_utilities.core.rank_zero", "torchmetrics.utilities.prints")


class RankSpec(NamedTuple):
    """What one forked rank is to be."""

    job: Job
    #: On this node.
    rank: int
    #: The same in every attempt, so that an unseeded `random_split` or initialisation comes out the same.
    seed: int
    main_port: int
    agent: AgentLauncher
    signal_mask: set[int] | None = None


def run_rank(spec: RankSpec) -> None:
    job = spec.job
    # The variables of Lightning's own launcher, so that the script sees what it would with stock DDP.
    os.environ.update(
        LOCAL_RANK=str(spec.rank),
        NODE_RANK=str(job.node),
        WORLD_SIZE=str(job.ranks * job.nodes),
        MASTER_PORT=str(spec.main_port),
    )
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    for name in _RANK_ZERO_MODULES:
        if module := sys.modules.get(name):
            module.rank_zero_only.rank = spec.agent.first_rank + spec.rank
    random.seed(spec.seed)
    np.random.seed(spec.seed)
    torch.manual_seed(spec.seed)
    PROCESS.agent, PROCESS.arguments = spec.agent, job.arguments
    PROCESS.directory, PROCESS.import_path = os.getcwd(), job.import_path
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt_once)
    signal.pthread_sigmask(signal.SIG_SETMASK, spec.signal_mask or set())
    run_program(job.kind, job.program, [*job.arguments, *job.added_arguments])


def run_program(kind: str, program: str, arguments: list[str]) -> None:
    """Unlike `runpy`, this leaves the program as `__main__` for its exit handlers, and out of our frames."""
    sys.argv = [program, *arguments]
    main, code = _load(kind, program)
    sys.argv[0] = str(main.__file__)
    sys.modules["__main__"] = main
    try:
        exec(code, vars(main))
    except (SystemExit, KeyboardInterrupt) as exception:
        sys.last_value = exception
        raise
    except BaseException as exception:
        traceback = exception.__traceback__ and exception.__traceback__.tb_next
        sys.last_value = exception.with_traceback(traceback)
        sys.excepthook(type(exception), exception, traceback)
        sys.exit(1)


def _load(kind: str, program: str) -> tuple[ModuleType, CodeType]:
    main = ModuleType("__main__")
    if kind == "script":
        loader = SourceFileLoader("__main__", program)
        vars(main).update(__file__=program, __loader__=loader)
        return main, loader.source_to_code(loader.get_data(program), program)
    spec: Any = importlib.util.find_spec(program)
    vars(main).update(__file__=spec.origin, __loader__=spec.loader, __package__=spec.parent, __spec__=spec)
    return main, spec.loader.get_code(program)

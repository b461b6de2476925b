"""Gives DataLoader workers that are not forked, the default from Python 3.14 on, what forked ones inherit."""

import multiprocessing
import os
import threading
from functools import partial
from pathlib import Path

from lightning_resilience._compat.torch_private import prepare_loader_workers
from lightning_resilience._util.patches import Patches
from lightning_resilience.watch.stack_dumps import dump_on_request


def watch_loader_workers(dumps: Path, patches: Patches) -> None:
    prepare_loader_workers(partial(_prepare, dumps), patches)


def _prepare(dumps: Path) -> None:
    threading.Thread(target=_end_with_rank, name="resilience-worker", daemon=True).start()
    dump_on_request(dumps)


def _end_with_rank() -> None:
    """torch's worker watches its parent, which is a fork server that waits for the worker in turn."""
    if rank := multiprocessing.parent_process():
        rank.join()
        os._exit(1)

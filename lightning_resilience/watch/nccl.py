"""Keeps NCCL from taking a process down before it has saved, and from holding it up afterwards."""

import os
import threading
from contextlib import suppress

import psutil
import torch.distributed as dist

from lightning_resilience._compat.torch_private import abort_process_groups, is_distributed
from lightning_resilience.console import say

_VARIABLES = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING")
_TIME_TO_ABORT = 3.0


def leave_errors_to_us(*, speaks: bool) -> None:
    """Before the process group is made. torch's own handling aborts, which lets a queued update run on garbage."""
    given = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun sets it for its workers if the user has not
        with suppress(psutil.Error):
            if _VARIABLES[0] not in psutil.Process(os.getppid()).environ() and given.get(_VARIABLES[0]) == "1":
                del given[_VARIABLES[0]]
    if not given:
        os.environ[_VARIABLES[0]] = "0"
    elif speaks and (setting := next(iter(given.items())))[1] != "0":
        say(f"your {'='.join(setting)} stays, but lets an NCCL error end a rank before it saves. 0 would not.")


def abort_after_saving() -> None:
    """Frees a training thread that waits for the device. From here on the weights may be garbage."""
    if is_distributed() and "nccl" in dist.get_backend():
        thread = threading.Thread(target=abort_process_groups, name="resilience-abort", daemon=True)
        with suppress(RuntimeError):  # no thread starts during shutdown
            thread.start()
            thread.join(_TIME_TO_ABORT)

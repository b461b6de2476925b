"""Keeps NCCL from taking a process down before it has saved, and frees a device that waits in a collective."""

import os
import threading
from contextlib import suppress
from typing import Any

import psutil

from lightning_resilience._compat import torch_private
from lightning_resilience._util.console import say
from lightning_resilience._util.patches import Patches

_ERROR_HANDLING = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING")
# The first ends a rank whose context is broken before it can say so. With the second, a rank that hears of an error
# takes the GIL for a dump, and aborts eight minutes later.
_ALSO_OFF = ("TORCH_NCCL_RETHROW_CUDA_ERRORS", "TORCH_NCCL_DUMP_ON_TIMEOUT")


def leave_errors_to_us(patches: Patches, *, speaks: bool) -> None:
    """A process group reads these as it is made."""
    given = {name: os.environ[name] for name in _ERROR_HANDLING if name in os.environ}
    if "TORCHELASTIC_RUN_ID" in os.environ and given.get(_ERROR_HANDLING[0]) == "1":
        with suppress(psutil.Error):  # torchrun sets it for its workers if the user has not
            if _ERROR_HANDLING[0] not in psutil.Process(os.getppid()).environ():
                del given[_ERROR_HANDLING[0]]
    name, value = next(iter(given.items()), (_ERROR_HANDLING[0], "0"))
    if value == "0":
        for variable in (_ERROR_HANDLING[0], *(other for other in _ALSO_OFF if other not in os.environ)):
            patches.set_variable(variable, "0")
    elif speaks:
        say(f"your {name}={value} stays, but lets an NCCL error end a rank before it saves. 0 would not.")


def has_failed() -> bool:
    """Whether torch has seen a collective fail. It raises nothing, and the collective's output may be garbage."""
    return any(backend.get_error().name != "SUCCESS" for backend in torch_private.nccl_backends())


def abort() -> None:
    """Begin to end every collective, which leaves garbage in its output. It returns at once, as an abort may not.

    torch's own function would also unregister the groups, which a save hook or a sharded model still asks for ranks.
    """

    def abort_one(backend: Any) -> None:
        with suppress(RuntimeError):
            backend.abort()

    for backend in torch_private.nccl_backends():  # all at once, since one's abort may wait for another's
        threading.Thread(target=abort_one, args=(backend,), name="resilience-abort", daemon=True).start()

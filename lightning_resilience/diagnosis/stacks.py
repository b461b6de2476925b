"""Python stacks as plain data, and what they say about a rank."""

import linecache
import re
import sysconfig
from collections.abc import Sequence
from typing import NamedTuple

from lightning_resilience.redaction import redact

# Matches tracebacks ("line 3, in f") and faulthandler's dumps ("line 3 in f").
_FRAME_LINE = re.compile(r'^\s*File "(.+)", line (\d+),? in (\S+)', re.MULTILINE)
_FRAMEWORK = re.compile(
    r"/(torch|torchmetrics|lightning/(pytorch|fabric)|pytorch_lightning|lightning_(fabric|utilities))/"
    r"|/lightning_resilience/(?!testing\.py)(\w+\.py|(_compat|watch|checkpoint|launch|plugins|sync|artifacts)/)"
)
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_DEBUGGER = re.compile(r"/(bdb|pdb)\.py$|/(pudb|ipdb|_pydevd_bundle)/")
_OUR_WAITS = {name: name for name in ("barrier", "run_on_rank_zero", "rank_zero_first")} | {
    "on_finish": "teardown",
    "_wait_until_all_skip": "a skipped step",
}
_WRAPPERS = ("watch/collective_log.py", "watch/pace.py", "plugins/stragglers.py", "_dynamo/eval_frame.py")
_ANY_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python3\.\d+/")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
DEVICE_QUEUE = "the device's queue"


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    code: str = ""

    def with_code(self) -> "Frame":
        return self._replace(code=redact(linecache.getline(self.file, self.line).strip()))

    def __str__(self) -> str:
        place = f"{self.file.rpartition('/')[2]}:{self.line} in {self.function}"
        return f"{place}: {self.code}" if self.code else place


def parse_traceback(text: str) -> tuple[Frame, ...]:
    return tuple(Frame(file, int(line), name).with_code() for file, line, name in _FRAME_LINE.findall(text))


def parse_dump(text: str) -> tuple[Frame, ...]:
    """From a faulthandler dump, the stack of the thread that crashed or else the main one, outermost frame first."""
    threads = re.split(r"^(?=Thread 0x|Current thread 0x)", text, flags=re.MULTILINE)
    crashed = [thread for thread in threads if thread.startswith("Current") and "Fatal Python error" in text]
    return parse_traceback((crashed or threads)[-1])[::-1]


def format_stack(frames: Sequence[Frame]) -> str:
    return "\n".join(
        f'  File "{frame.file}", line {frame.line}, in {frame.function}' + (f"\n    {frame.code}" if frame.code else "")
        for frame in frames
    )


def is_installed(file: str) -> bool:
    return _INSTALLED.search(file) is not None


def is_framework(file: str) -> bool:
    installed = _INSTALLED.search(file)
    is_standard = file.startswith(_STANDARD_LIBRARY) or _ANY_STANDARD_LIBRARY.search(file)  # a log's may be another
    if file.startswith("<") or (is_standard and not installed):
        return True
    # A project may well live in ~/torch/, so only an installed torch counts; this package counts anywhere.
    match = _FRAMEWORK.search(file, installed.end() - 1 if installed else 0)
    return match is not None and (installed is not None or "lightning_resilience" in match[0])


def users_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost line that the user wrote, among those that the Trainer called if there are any."""
    trainer_at = max((i for i, frame in enumerate(frames) if frame.file.endswith("trainer/trainer.py")), default=0)
    for part in (frames[trainer_at:], frames):
        foreign = [frame for frame in part if not is_framework(frame.file)]
        own = [frame for frame in foreign if not is_installed(frame.file)]
        if foreign:  # the user's code may itself be an installed package
            return (own or foreign)[-1]
    return None


def in_debugger(frames: Sequence[Frame]) -> bool:
    # `python -m pdb` leaves `run` frames at the bottom of a running program; a prompt is always under these.
    return any(
        frame.function in ("interaction", "do_wait_suspend") and _DEBUGGER.search(frame.file) for frame in frames
    )


def collective_in(frames: Sequence[Frame]) -> str | None:
    """The name of the operation in which this stack waits for other ranks, if it does."""
    if not frames:
        return None
    if any(frame.function == "wait_for_device" for frame in frames[-4:]):
        return DEVICE_QUEUE
    for depth, frame in enumerate(frames[::-1]):
        if frame.function == "wait_for_other_ranks" and frame.file.endswith("sync/waiting.py"):
            callers = [caller.function for caller in frames[: -depth - 1] if "/lightning_resilience/" in caller.file]
            return next((_OUR_WAITS[name] for name in reversed(callers) if name in _OUR_WAITS), "a download")
    # On a GPU, beginning a collective can block too.
    file, _, function, _ = next((frame for frame in frames[::-1] if not frame.file.endswith(_WRAPPERS)), frames[-1])
    if function == "_engine_run_backward":
        return "backward (all_reduce)"
    if "/torch/nn/parallel/" in file:
        return "DDP's broadcast"
    if "/torch/distributed/" in file:
        return function
    if file.endswith("fabric/utilities/distributed.py"):
        return "barrier"
    return None


def waits_for_loader(frames: Sequence[Frame]) -> bool:
    return any(frame.function == "_try_get_data" for frame in frames)


def loads_a_batch(frames: Sequence[Frame]) -> bool:
    """Whether a DataLoader worker is busy, as opposed to waiting for its next indices."""
    return any(frame.file.endswith("data/_utils/fetch.py") for frame in frames) or (
        bool(frames) and not is_framework(frames[-1].file)
    )

"""The training scripts of `test_own_faults.py`."""

import errno
import functools
import os
import pkgutil
import re
import shutil
import sys
import threading

from tests.harness.toy import FOLDER, At, first_time, fit, record


def train(trouble, **arguments):
    """The trouble begins at step 2 of the first attempt."""
    begin = At("on_train_batch_start", lambda trainer: first_time(trainer.global_rank) and trouble(), step=2)
    fit(callbacks=[begin, *arguments.pop("callbacks", ())], callback={"every_n_train_steps": 3}, **arguments)


def clear_scratch():
    for folder in (FOLDER / "scratch/0").iterdir():
        shutil.rmtree(folder, ignore_errors=True)


def refuse_writes(pattern):
    """To every file whose path matches, as a full disk does."""

    def check(path):
        if re.search(pattern, str(path)):
            record("refused", os.path.basename(path))
            raise OSError(errno.ENOSPC, "No space left on device")

    def audit(event, arguments):
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            check(arguments[0])

    def pwrite(descriptor, *arguments, write=os.pwrite):
        check(os.readlink(f"/proc/self/fd/{descriptor}"))
        return write(descriptor, *arguments)

    sys.addaudithook(audit)
    os.pwrite = pwrite


def break_functions(*names):
    """On every thread but training's."""
    for name in names:
        module, _, path = name.partition(":")
        owner, _, attribute = path.rpartition(".")
        owner = pkgutil.resolve_name(f"lightning_resilience.{module}:{owner}")

        working = getattr(owner, attribute)

        def broken(*args, name=name, original=working, **kwargs):
            if threading.current_thread() is threading.main_thread():
                return original(*args, **kwargs)
            record("broke", name)
            raise ZeroDivisionError

        setattr(owner, attribute, broken)


def refuse_threads():
    def start(thread):
        record("refused", thread.name)
        raise RuntimeError("can't start new thread")

    threading.Thread.start = start


def waits_for_trouble(trouble, count):
    """Stays at step 7 until each of `count` things has gone wrong."""

    def wait(trainer):
        while (FOLDER / "happened-0").exists() and not (FOLDER / "seen").exists():
            lines = (FOLDER / "events.jsonl").read_text().splitlines()
            if len({re.search(r'"at": "(.*?)"', line)[1] for line in lines if '"broke"' in line}) >= count:
                (FOLDER / "seen").touch()

    train(trouble, callbacks=[At("on_train_batch_start", wait, step=7)])


def breaks(*names):
    waits_for_trouble(functools.partial(break_functions, *names), len(names))


def is_cleared_and_mended():
    def wait(trainer):
        while (FOLDER / "happened-0").exists() and len(list(FOLDER.glob("scratch/0/**/joined.*"))) < 2:
            pass

    clear = At("on_before_optimizer_step", lambda _: first_time(0) and clear_scratch(), rank=0, step=2)
    fit(callbacks=[clear, At("on_train_batch_start", wait, step=4)])

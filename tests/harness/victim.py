"""Lets the soak make a rank raise, hang or die in a save, at whatever instruction it has reached."""

import os
import signal
import threading
import time

from toy import FOLDER, pl, record

RAISE, HANG = signal.SIGRTMIN + 1, signal.SIGRTMIN + 2


class Struck(RuntimeError):
    pass


def _raise(*_):
    raise Struck(f"in process {os.getpid()}")


def _hang(*_):
    while True:
        time.sleep(3600)


class DiesWhileSaving(pl.Callback):
    """The first rank to save after the soak has left a delay in a file dies that much later."""

    def on_save_checkpoint(self, *_):
        claimed = FOLDER / f"die-in-save-{os.getpid()}"
        try:
            (FOLDER / "die-in-save").rename(claimed)
        except FileNotFoundError:
            return
        record("doomed")
        threading.Timer(float(claimed.read_text()), os.kill, (os.getpid(), signal.SIGKILL)).start()


signal.signal(RAISE, _raise)
signal.signal(HANG, _hang)
record("launched")

import subprocess
import sys

# Garbage whose finalizer lets go of the GIL, beside threads that come and go, as gloo's do when they take the GIL.
LOOKS_AMID_GARBAGE = """
import gc, threading, time
from lightning_resilience.watch.stack_dumps import stack_of_thread
class Garbage:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        time.sleep(0.0001)
def churn():
    while True:
        (thread := threading.Thread(target=int)).start()
        thread.join()
threading.Thread(target=churn, daemon=True).start()
for count in range(3000):
    gc.set_threshold(1 + count % 7)
    Garbage()
    assert stack_of_thread(threading.get_ident())
assert gc.isenabled()
gc.disable()
assert stack_of_thread(threading.get_ident()) and not gc.isenabled()
"""


def test_looking_at_a_stack_does_not_deadlock_the_interpreter():
    assert subprocess.run([sys.executable, "-c", LOOKS_AMID_GARBAGE], timeout=60).returncode == 0


ASKS_AMID_THREADS = """
import os, sys, threading
from pathlib import Path
from lightning_resilience._util.patches import Patches
from lightning_resilience.watch.stack_dumps import enable_dumps, request_stack
dumps = Path(sys.argv[1])
enable_dumps(dumps, lambda: False, Patches())
def recurse(depth):
    return depth and recurse(depth - 1)
def churn():
    for _ in range(3000):
        (thread := threading.Thread(target=recurse, args=(50,))).start()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGURG)
        recurse(300)
        thread.join()
import signal
(churner := threading.Thread(target=churn)).start()
churner.join()
assert "in join" in dumps.read_text()
"""


def test_a_dump_does_not_crash_a_process_whose_other_threads_run(tmp_path):
    assert subprocess.run([sys.executable, "-c", ASKS_AMID_THREADS, tmp_path / "dumps"], timeout=60).returncode == 0

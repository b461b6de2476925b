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

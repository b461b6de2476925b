"""How long the command takes to start, and to explain 100 MB of log."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = Path(sys.executable).with_name("lightning-resilience")
PROGRESS = "[rank{0}]: Epoch 3:  41%|####      | 4100/10000 [10:02<14:26, 6.8it/s, loss=2.{0}]\n"
TIMEOUT = (
    "[rank{0}]:[E ProcessGroupNCCL.cpp:563] [Rank {0}] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=3, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) "
    "ran for 600014 milliseconds before timing out.\n"
)
ERROR = "[rank7]: Traceback (most recent call last):\n[rank7]:   File \"a.py\", line 1, in f\n[rank7]: KeyError: 'x'\n"


def block(line):
    return "".join(line.format(rank) for rank in range(1000))


def measure(*arguments):
    began = time.perf_counter()
    with subprocess.Popen([COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as process:
        answer = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - began, usage.ru_maxrss / 1024, answer


def main():
    print(f"Start-up: {min(measure('--version')[0] for _ in range(5)):.2f} s\n\n| Log | Time | Memory |\n|---|---|---|")
    logs = {
        "Progress, then an exception": ("", block(PROGRESS), ERROR),
        "The same, all in one line": ("", block(PROGRESS).replace("\n", " "), ERROR.replace("\n", " ")),
        "An exception, then nothing but timeouts": (ERROR, block(TIMEOUT), ""),
    }
    with tempfile.NamedTemporaryFile("w") as file:
        for name, (start, middle, end) in logs.items():
            file.truncate(file.seek(0))
            file.writelines([start, *[middle] * (10**8 // len(middle)), end])
            file.flush()
            seconds, megabytes, answer = measure("explain", file.name)
            assert answer.startswith("rank 7 raised KeyError"), answer
            print(f"| {name} | {seconds:.1f} s | {megabytes:.0f} MB |")


if __name__ == "__main__":
    main()

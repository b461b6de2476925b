"""Starts `trainee.py` as each contender would, and reads back its steps."""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

HERE = Path(__file__).parent
PEER_ENVIRONMENT = Path(os.environ.get("PEER_VENV", HERE.parent / ".venv-nvrx"))


class Step(NamedTuple):
    number: int
    time: float
    pid: int


class Run:
    def __init__(self, out, process):
        self.out, self.process, self.began = out, process, time.time()

    def steps(self, rank=0):
        path = self.out / f"steps-{rank}"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [Step(int(number), float(when), int(pid)) for number, when, pid in map(str.split, lines)]

    def wait_until(self, condition, pause=0.2):
        give_up = time.monotonic() + 240
        while not (result := condition()):
            assert self.process.poll() is None and time.monotonic() < give_up, (self.out / "log").read_text()
            time.sleep(pause)
        return result

    def finish(self):
        assert self.process.wait() == 0, (self.out / "log").read_text()
        return self


def launcher_of(contender):
    if contender in ("ours", "stock"):
        return [sys.executable]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"--rdzv-endpoint=127.0.0.1:{probe.getsockname()[1]}"
    options = ["--nproc-per-node=2", "--max-restarts=100", "--rdzv-backend=c10d", endpoint, "--local-addr=127.0.0.1"]
    if contender == "torchrun":
        return [sys.executable, "-m", "torch.distributed.run", *options]
    return [PEER_ENVIRONMENT / "bin/ft_launcher", "--ft-rank-heartbeat-timeout=60", *options]


@contextmanager
def started(contender, script="trainee.py", **settings):
    # With a shared store, torchrun's restarts of stock Lightning trip over the last attempt's keys.
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    env["PYTHONDONTWRITEBYTECODE"] = ""  # pip has compiled the peers, but does not compile an editable install
    with tempfile.TemporaryDirectory() as out, Path(out, "log").open("w") as log:
        command = [*launcher_of(contender), HERE / script, json.dumps({"out": out, "contender": contender, **settings})]
        with subprocess.Popen(command, env=os.environ | env, stdout=log, stderr=log) as process:
            try:
                yield Run(Path(out), process)
            finally:
                _end(process)


def _end(process):
    """Stock DDP's ranks may wait for each other after a SIGTERM."""
    if process.poll() is None:
        job = [leader := psutil.Process(process.pid), *leader.children(recursive=True)]
        process.terminate()
        for left in psutil.wait_procs(job, timeout=20)[1]:
            with suppress(psutil.NoSuchProcess):
                left.kill()


def spread(values, form=".2f"):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

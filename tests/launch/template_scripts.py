"""The training scripts of `test_templates.py`."""

import atexit
import gzip
import io
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import torch
from tqdm import tqdm

from lightning_resilience import fetch, run_on_rank_zero
from tests.harness.toy import FOLDER, RANK, At, first_time, fit, gate, record


def fit_using(work, **arguments):
    """Each attempt calls `work` as it begins to train, and records what that gives."""
    record("start-up")
    return fit(callbacks=[At("on_train_start", lambda _: record("used", value=work()))], **arguments)


def plain():
    atexit.register(record, "atexit")
    fit_using(int)
    record("after")


def trains_two_stages():
    record("start-up")
    model = fit(max_epochs=1, name="first").lightning_module
    fit(lambda: model, max_epochs=2)


def uses_native_pools():
    import h5py
    import pyarrow.csv
    import tokenizers
    from sklearn.cluster import KMeans

    torch.set_num_threads(2)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from its version 1
    with h5py.File(FOLDER / f"data-{RANK}.h5", "w") as file:
        file["x"] = np.arange(100)
    data = h5py.File(FOLDER / f"data-{RANK}.h5")

    def work():
        table = pyarrow.csv.read_csv(io.BytesIO(b"k,v\n" + b"1,2\n" * 500_000))
        return [
            int(torch.ones(1000, 1000).exp().log().round().sum()),
            (np.ones((500, 500)) @ np.ones((500, 500))).sum(),
            len(set(KMeans(2, n_init=1).fit_predict(np.arange(2000.0).reshape(-1, 2)))),
            table.group_by("k").aggregate([("v", "sum")]).to_pylist(),
            sum(found.ids[0] for found in tokenizer.encode_batch(["b" * 1000] * 1000)),
            int(data["x"][:].sum()),
            torch.get_num_threads(),
        ]

    record("first", value=[work(), psutil.Process().num_threads()])
    fit_using(work)


def shares_things_with_its_forks():
    (FOLDER / f"input-{RANK}").write_text("abcdef")
    source, log = open(FOLDER / f"input-{RANK}", "rb", buffering=0), open(FOLDER / f"log-{RANK}", "w")  # noqa: SIM115
    source.read(2)
    log.write("header\n")
    lock = multiprocessing.Lock()
    for _ in tqdm(range(3)):
        pass
    signal.alarm(3000)

    def work():
        print("began", file=log, flush=True)
        has_alarm = signal.getitimer(signal.ITIMER_REAL)[0] > 2000
        return [source.read(2).decode(), lock.acquire(timeout=5), has_alarm]

    fit_using(work)


def draws_in_setup():
    def draw(_):
        record("used", value=[random.random(), np.random.rand(), torch.rand(1).item()])

    record("start-up")
    fit(callbacks=[At("setup", draw)])


def downloads(url):
    import httpx
    import requests

    session, client = requests.Session(), httpx.Client()

    def work():
        return [fetch(url).stat().st_size, len(session.get(url).content), len(client.get(url).content)]

    work()
    fit_using(work)


def works_on_rank_zero():
    drawn = run_on_rank_zero(time.time_ns)
    fit_using(lambda: drawn)


def holds_a_thread():
    pool = ThreadPoolExecutor(1)
    pool.submit(int).result()
    fit_using(lambda: pool.submit(int, 1).result())


def holds_a_thread_on_rank_one():
    pool, drawn = ThreadPoolExecutor(1), run_on_rank_zero(time.time_ns)
    if RANK == 1:
        pool.submit(int).result()
    fit_using(lambda: drawn)


def holds_a_process():
    helper = subprocess.Popen(["sleep", "600"])
    atexit.register(helper.terminate)
    subprocess.run(["true"])
    fit_using(lambda: int(helper.poll() is None))


def holds_a_socket():
    listener = socket.create_server(("127.0.0.1", 0))
    fit_using(lambda: int(listener.fileno() > 0))


def holds_a_compressed_log():
    with gzip.open(FOLDER / f"log-{RANK}.gz", "wt") as log:
        fit_using(lambda: log.write("x"))


def holds_a_native_pool():
    traced = torch.jit.CompilationUnit("def one(x):\n    return torch.jit.wait(torch.jit.fork(torch.abs, x))\n")
    traced.one(torch.ones(1))
    fit_using(lambda: int(traced.one(torch.ones(1))))


def reads_a_temporary_folder():
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        with open(f"{folder}/data", "w") as file:
            file.write("data")
        fit_using(lambda: os.listdir(folder))


def refuses_a_fork():
    made_in = os.getpid()

    def work():
        if os.getpid() != made_in:
            raise RuntimeError("This class is not fork-safe")

    fit_using(work)


def waits_in_training():
    record("start-up")
    fit(callbacks=[At("on_train_batch_start", lambda _: gate(), step=4)])


def signals_the_standbys(number):
    def waiting():
        others = [found for found in psutil.Process().parent().children() if found.pid not in earlier]
        return [found.pid for found in others if found.io_counters().write_count]  # each tells the server its pid

    def note_start(_):
        earlier.update(found.pid for found in psutil.Process().parent().children())
        record("used", value=os.getpid())

    def on_incident(_):
        while len(pids := waiting()) < 2:
            time.sleep(0.01)
        os.kill(pids[0], number)
        record("standbys", value=pids)

    earlier = set()
    record("start-up")
    fit(callbacks=[At("on_train_start", note_start)], callback={"on_incident": on_incident})


def raises_system_exit_in_its_handler():
    def fail(_):
        if first_time(f"raise-{RANK}"):
            raise KeyError

    try:
        fit(callbacks=[At("on_train_batch_start", fail, step=8)])
    except KeyError:
        raise SystemExit(0) from None

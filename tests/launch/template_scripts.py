"""The training scripts of `test_templates.py`."""

import asyncio
import atexit
import fcntl
import gzip
import io
import mmap
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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


def leaves_messages_behind():
    queue, (ours, theirs) = multiprocessing.Queue(), multiprocessing.Pipe()

    def work():
        found = [queue.empty(), not ours.poll()]
        queue.put("from an earlier attempt")
        theirs.send("from an earlier attempt")
        while queue.empty():  # its thread writes it
            time.sleep(0.01)
        return found

    fit_using(work)


def lists_a_folder_lazily():
    (folder := FOLDER / f"shards-{RANK}").mkdir()
    (folder / "first").touch()
    entries = os.scandir(folder)
    fit_using(lambda: [entry.name for entry in entries])


def watches_its_own_process():
    this, parent = psutil.Process(), psutil.Process().parent()
    pid_of_parent = parent.pid
    fit_using(lambda: [this.pid == os.getpid(), this.is_running(), parent.pid == pid_of_parent])


def starts_its_helpers_in_a_hook():
    done = threading.Event()
    thread, process = threading.Thread(target=done.wait), multiprocessing.get_context("fork").Process(target=int)

    def work():
        process.start()
        process.join()
        thread.start()
        is_alive = thread.is_alive()
        done.set()
        thread.join()
        return [is_alive, process.exitcode]

    fit_using(work)


def trains_within_an_mlflow_run():
    import mlflow

    mlflow.set_tracking_uri(f"file:{FOLDER}/mlruns-{RANK}")
    with mlflow.start_run() as run:
        fit_using(lambda: mlflow.log_metric("attempt", 1) or mlflow.active_run().info.run_id == run.info.run_id)
    record("runs", value=[found.info.status for found in mlflow.search_runs(output_format="list")])


def loses_a_fork_as_it_starts():
    def in_fork():
        forks.append(os.getpid())
        if RANK == 1 and len(forks) == 4 and first_time("lost"):  # the template and a rank are each forked twice
            os.kill(os.getpid(), signal.SIGKILL)

    forks = []
    os.register_at_fork(after_in_child=in_fork)
    fit_using(int)


def reads_a_file_that_it_writes_afterwards():
    import h5py

    def is_locked():
        with open(path) as other:
            try:
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    with h5py.File(path := FOLDER / f"data-{RANK}.h5", "w") as file:
        file["x"] = [7]
    with h5py.File(path) as file:
        fit_using(lambda: [int(file["x"][0]), is_locked()])
    with h5py.File(path, "a") as file:
        file["predictions"] = [1]


def holds_an_hdf5_file_for_writing():
    import h5py

    with h5py.File(FOLDER / f"predictions-{RANK}.h5", "w") as file:
        fit_using(lambda: len(file.create_dataset("x", data=[7])))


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
    pool.submit(torch.ones(10**6).exp).result()  # OpenMP now knows that thread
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


def holds_messages():
    shards = multiprocessing.SimpleQueue()
    shards.put(1)
    fit_using(shards.get)


def holds_shared_memory():
    counter = mmap.mmap(-1, 1)

    def count():
        counter[0] += 1
        return counter[0]

    fit_using(count)


def holds_an_event_loop():
    async def main():
        fit_using(lambda: int(asyncio.get_running_loop().is_running()))
        await asyncio.sleep(0.001)

    asyncio.run(main())


def holds_a_lock(take=fcntl.lockf):
    with open(FOLDER / f"lock-{RANK}", "w") as lock:
        take(lock, fcntl.LOCK_EX)
        fit_using(lambda: Path(f"/proc/self/fdinfo/{lock.fileno()}").read_text().count("lock:"))


def holds_an_exclusive_flock():
    holds_a_lock(fcntl.flock)


def has_used_the_profiler():
    with torch.profiler.profile():
        torch.ones(1)
    fit_using(lambda: 1)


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

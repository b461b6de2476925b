"""Small logs, written for these tests in the formats of torch, torchrun, Slurm and Kubernetes."""

import gzip
import io
import itertools
import json
import random
import re
import sys
from types import SimpleNamespace

import pytest

from lightning_resilience.cli.main import main
from lightning_resilience.diagnosis.logs import scanner


def raised(rank, error, function="training_step"):
    lines = [
        "Traceback (most recent call last):",
        f'  File "/app/train.py", line 7, in {function}',
        "    work()",
        error,
    ]
    return "".join(f"[rank{rank}]: {line}\n" for line in lines)


def timeout(rank, seq=9, op="ALLREDUCE", size=100, member=None):
    return (
        f"[rank{rank}]:[E ProcessGroupNCCL.cpp:563] [Rank {rank if member is None else member}] Watchdog caught "
        f"collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, NumelIn={size}, NumelOut={size}, "
        "Timeout(ms)=600000) ran for 600014 milliseconds before timing out.\n"
    )


def root_cause(rank, local, status):
    return (
        f"E0101 00:00:00.0 1 api.py:826] failed (exitcode: {status}) local_rank: {local} (pid: 77) of binary: python\n"
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n"
        "Root Cause (first observed failure):\n[0]:\n"
        f"  host      : node-b\n  rank      : {rank} (local_rank: {local})\n  exitcode  : {status} (pid: 77)\n"
    )


def bare(error, prefix=""):
    return raised(0, error).replace("[rank0]: ", prefix)


def dump(rank, begun):
    return (
        f"[rank{rank}]:[E ProcessGroupNCCL.cpp:1] [PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal. "
        f"Last enqueued NCCL work: {begun}, last completed NCCL work: 8.\n"
    )


def fingerprint(rank, op):
    call = f"Rank {rank} is running collective: CollectiveFingerPrint(SequenceNumber=3, OpType={op})"
    return raised(rank, f"RuntimeError: Detected mismatch between collectives on ranks. {call}")


TIMEOUTS = timeout(0) + timeout(1) + timeout(3)
PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4"
STEPS = "".join(f"step {step} loss 1.0\n" for step in range(30))
CHAIN = "[rank1]: The above exception was the direct cause of the following exception:\n"
KEY, KILLED = raised(2, "KeyError: 1"), root_cause(2, 2, -9)
WORKER = raised(1, "RuntimeError: DataLoader worker (pid(s) 4) exited unexpectedly")
STOP = "W0101 api.py:1] Received 15 death signal, shutting down workers\n"
LOST_STORE = "[rank9]:[W TCPStore.cpp:1] recvValue failed on SocketImpl(fd=3, remote=[a]:2): got 0 bytes\n"
SLOW_STORE = "[W socket.cpp:1] [c10d] waitForInput: socket SocketImpl(fd=3) timed out after 60000ms\n"
NO_IPV6 = "[W socket.cpp:1] The client socket has failed to connect to [a]:1 (errno: 101 - Network is unreachable).\n"
CASES = {
    "exception": (STEPS + raised(2, "KeyError: 'x'") + TIMEOUTS + root_cause(0, 0, -6), "exception", [2], "KeyError"),
    "under lost peers": (raised(0, PEER) + raised(1, "AssertionError"), "exception", [1], "AssertionError"),
    "an unusual name": (raised(1, "mine.BadBatch: 7") + raised(0, PEER), "exception", [1], "BadBatch: 7"),
    "after a survived one": (raised(0, "OSError: x") + STEPS + raised(1, "KeyError: 1"), "exception", [1], "KeyError"),
    "GPU memory": (
        raised(3, "torch.OutOfMemoryError: CUDA out of memory. Tried 2 GiB"),
        "exception",
        [3],
        "GPU memory",
    ),
    "killed": (raised(8, PEER) + root_cause(10, 2, -9), "killed", [10], "rank 10 (node-b) died of SIGKILL"),
    "killed, only locally known": (root_cause(10, 2, -9).partition("\n")[0], "killed", [], "local rank 2"),
    "killed after the timeouts": (TIMEOUTS + root_cause(0, 0, -9), "hang", [2], "rank 2 never joined"),
    "Lightning's launcher": ("[rank: 1] Child process with PID 5 terminated with code -9.", "killed", [1], "SIGKILL"),
    "host memory": ("srun: error: node-b: task 5: Out Of Memory\n", "killed", [5], "host memory"),
    "worker": (
        raised(1, "RuntimeError: DataLoader worker (pid 4) is killed by signal: Killed."),
        "exception",
        [1],
        "worker",
    ),
    "disk": (raised(0, "OSError: [Errno 28] No space left on device") + timeout(1), "exception", [0], "disk is full"),
    "time limit": (
        "slurmstepd: error: *** JOB 1 ON a CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***\n" + raised(0, PEER),
        "preempted",
        [],
        "time limit",
    ),
    "preemption": (
        "*** JOB 1 ON a CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***",
        "preempted",
        [],
        "preempted",
    ),
    "node": ("srun: error: Node failure on node-c\n" + TIMEOUTS, "unreachable", [], "node node-c"),
    "ECC": (raised(6, "RuntimeError: CUDA error: uncorrectable ECC error encountered"), "exception", [6], "hardware"),
    "network": (
        "[rank4]: a:1:2 [0] NCCL WARN NET/IB : Got completion with error 12\n" + TIMEOUTS,
        "unreachable",
        [4],
        "network",
    ),
    "rendezvous": (raised(0, "torch.distributed.DistStoreError: Timed out. 3/4 clients joined."), "hang", [], "3/4"),
    "store": (raised(5, "torch.distributed.DistStoreError: wait timeout after 60000ms, keys: /0"), "hang", [], "60 s"),
    "rank 0 lost": (
        "[rank9]:[W TCPStore.cpp:1] sendBytes failed on SocketImpl(fd=3, addr=[b]:1, remote=[node-a]:2): Broken pipe\n",
        "unreachable",
        [0],
        "(node-a)",
    ),
    "absent": (raised(0, "RuntimeError: Ranks 1, 2 failed to pass monitoredBarrier in 9000 ms"), "hang", [1, 2], "9 s"),
    "another operation": (TIMEOUTS + timeout(2, op="BROADCAST"), "desync", [2], "kind or size"),
    "another size": (TIMEOUTS + timeout(2, size=1), "desync", [2], "kind or size"),
    "another number": (TIMEOUTS + timeout(2, seq=8), "desync", [2], "how many"),
    "other groups": (timeout(4, member=0) + timeout(1, seq=2) + timeout(0, seq=2), "hang", [], "does not show"),
    "one node's log": (timeout(30) + timeout(31), "hang", [], "does not show"),
    "clean-up after a timeout": (TIMEOUTS + raised(0, "ValueError: closed file"), "hang", [2], "never joined"),
    "ours": ("[resilience] ranks 1-3 (a) hung in train_step at step 8: no progress\n", "hang", [1, 2, 3], "step 8"),
}
# The wording is part of the diagnosis only where a phrase is given.
for name, (log, kind, culprits, *phrase) in {
    "idle at the dump": (timeout(0) + dump(1, 9) + dump(2, 8), "hang", [2]),
    "only dumps": (dump(0, 9) + dump(1, 8), "hang", [1]),
    "NCCL's world size": ("NCCL INFO comm 0x1 rank 0 nranks 5 - Init COMPLETE\n" + TIMEOUTS, "hang", [2, 4]),
    "torchrun's world size": (timeout(0) + timeout(1) + root_cause(2, 2, -15), "hang", [2]),
    "queued collectives": (TIMEOUTS + timeout(0, seq=10), "hang", [2]),
    "desync report": (timeout(0) + " - [5] finished collective #8, but didn't join collective #9\n", "hang", [5]),
    "fingerprints": ("".join(map(fingerprint, range(3), ["REDUCE", "GATHER", "REDUCE"])), "desync", [1]),
    "at the barrier": (raised(1, "RuntimeError: Rank 1 successfully reached monitoredBarrier, but"), "hang", []),
    "gloo's pipe": (raised(0, "RuntimeError: [gloo/transport/tcp/pair.cc:1] writev: Broken pipe"), "unknown", []),
    "an old store": (raised(1, "RuntimeError: Broken pipe"), "unreachable", [0]),
    "no connection": (bare("RuntimeError: connect() timed out."), "hang", []),
    "NCCL's echo": (raised(1, "RuntimeError: NCCL error in: a.cpp:1, internal error") + KEY, "exception", [2]),
    "NCCL's memory": ("[rank1]: Error while creating shared memory segment /dev/shm/x\n", "exception", [1], "shared"),
    "cuBLAS": (raised(1, "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "exception", [1], "GPU memory"),
    "an IB plugin": ("NCCL WARN NET/IBP : Got completion with status=12\n", "unreachable", []),
    "a download": (raised(1, "OSError: [Errno 101] Network is unreachable"), "exception", [1]),
    "a C++ type": (raised(1, "RuntimeError: float != c10::BFloat16"), "exception", [1]),
    "in C++": ("  what():  CUDA error: misaligned address\n" + root_cause(2, 2, -6), "exception", [2], "misaligned"),
    "a rank from torchrun": (bare("KeyError: 1") + root_cause(5, 1, 1), "exception", [5]),
    "not a victim's rank": (bare("KeyError: 1") + bare(PEER) + root_cause(5, 1, 1), "exception", []),
    "a worker's chain": (raised(1, "_queue.Empty") + CHAIN + WORKER, "exception", [1], "worker"),
    "a short write": (raised(0, "RuntimeError: [inline_container.cc:1] . unexpected pos 1"), "exception", [0], "disk"),
    "a reset, alone": (raised(1, "ConnectionResetError: x") + raised(0, PEER), "exception", [1]),
    "a reset, then the cause": (bare("ConnectionResetError: x") + WORKER, "exception", [1], "worker"),
    "raised late": (TIMEOUTS + KEY, "exception", [2]),
    "raised after a kill": (KILLED + raised(0, "ValueError: closed file"), "killed", [2]),
    "cancelled": (STOP + WORKER + "srun: error: a: task 0: Killed\n", "preempted", []),
    "Ctrl-C": (raised(0, "KeyboardInterrupt"), "preempted", []),
    "forced to end": ("Unable to shutdown process 77 via 15\n" + KILLED + raised(0, PEER), "unknown", []),
    "swept up": ("[rank: 1] Child process with PID 5 terminated with code 3.\nKilled\n", "killed", [1], "status 3"),
    "a quiet exit": (raised(0, PEER) + root_cause(1, 1, 3), "killed", [1], "status 3"),
    "a shell": ("job.sh: line 3: 42 Killed    python train.py\n", "killed", [], "SIGKILL"),
    "status 137": ("    Exit Code:    137\n", "killed", [], "SIGKILL"),
    "DeepSpeed": ("['python'] exits with return code = -9\n", "killed", [], "SIGKILL"),
    "accelerate": (bare("subprocess.CalledProcessError: Command 'x' died with <Signals.SIGKILL: 9>."), "killed", []),
    "mpirun": ("process rank 3 with PID 0 on node b exited on signal 9 (Killed).\n", "killed", [3]),
    "a pod's node": ("  Warning  NodeNotReady  2m  node-controller\n" + TIMEOUTS, "unreachable", []),
    "a preempted pod": ("  Normal  Preempted  2m  default-scheduler\n", "preempted", []),
    "others repeat a step": (KEY + "step 7 loss 1.0\n" * 40 + TIMEOUTS, "exception", [2]),
    "buffered output": (KEY + STEPS + root_cause(2, 2, 1), "exception", [2]),
    "fatal at last": ((raised(2, "OSError: x") + STEPS) * 10 + raised(2, "OSError: x"), "exception", [2]),
    "old warnings": (NO_IPV6 + SLOW_STORE + STEPS + TIMEOUTS, "hang", [2]),
    "a syntax error": ('[rank1]:   File "a.py", line 3\n[rank1]: SyntaxError: invalid syntax\n', "exception", [1]),
    "a lower-case name": (raised(1, "socket.timeout: timed out"), "exception", [1]),
}.items():
    CASES[name] = log, kind, culprits, "".join(phrase)


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines()).encode()


FORMS = {
    "plain": str.encode,
    "CRLF, colours and stray bytes": lambda text: (
        b"\xff\xfe\n" + each_line(lambda line: f"\x1b[31m{line}\x1b[0m\r")(text)
    ),
    "stacked prefixes": each_line(lambda line: "[pod/train-1/main] 2026-01-01T00:00:00.123Z 1: " + line),
    "behind a progress bar": lambda text: (
        "\r 41%|####  | 41/100 [00:01<00:02]" * 3 + "\n" * (text[:5] != "[rank") + text
    ).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture
def explain(tmp_path, capsys):
    def run(*logs, names=None, as_json=True):
        paths = [tmp_path / name for name in names or map(str, range(len(logs)))]
        for path, log in zip(paths, logs, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(log if isinstance(log, bytes) else log.encode())
        assert main(["explain", *map(str, paths), *["--json"] * as_json]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else printed

    return run


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", CASES)
def test_the_first_real_failure_is_found(explain, case, form):
    log, kind, culprits, phrase = CASES[case]
    incident = explain(FORMS[form](log))
    assert (incident["kind"], incident["culprit_ranks"]) == (kind, culprits)
    assert phrase in incident["summary"] and incident["quotes"]


def test_the_line_is_quoted_by_its_number_and_torchruns_victim_is_called_one(explain):
    printed = explain(CASES["exception"][0], names=["job.log"], as_json=False)
    assert "job.log:34: [rank2]: KeyError: 'x'" in printed and "train.py:7 in training_step: work()" in printed
    assert "torchrun's report names rank 0: victims" in printed and "ranks 0, 1, 3: waited in ALLREDUCE" in printed


@pytest.mark.parametrize("separator", ["\n", " "])
def test_interleaved_ranks_keep_their_own_stacks_even_without_line_breaks(explain, separator):
    stacks = [raised(0, PEER, "waits").splitlines(), raised(1, "KeyError: 1", "fails").splitlines()]
    incident = explain(separator.join(itertools.chain(*zip(*stacks, strict=True))))
    assert (incident["culprit_ranks"], incident["line"]) == ([1], "train.py:7 in fails: work()")


@pytest.mark.parametrize(
    ("log", "culprits"),
    [
        (bare("KeyError: 1", "[1,3]<stderr>:"), [3]),
        (bare("KeyError: 1", "(Worker pid=12) "), []),
        (bare("KeyError: 1", "[2026-01-01 00:00:00] "), []),
        (bare("KeyError: 1", "[any thing] [rank3]: "), [3]),
        (bare("\0KeyError: 1"), []),
        ("╭─ Traceback (most recent call last) ─╮\n│ /app/train.py:7 in main │\n╰─╯\nKeyError: 1\n", []),
        ((bare(PEER, "0: ") + bare("KeyError: 1", "1: ")).replace("\n", " "), [1]),
        ((KEY + root_cause(0, 0, 1) + bare("ChildFailedError: ")).replace("\n", " "), [2]),
    ],
    ids=["mpirun", "Ray", "a timestamp", "unknown", "NUL", "rich", "srun in one line", "torchrun in one line"],
)
def test_other_prefixes_and_layouts(explain, log, culprits):
    incident = explain(log)
    assert (incident["error_type"], incident["culprit_ranks"]) == ("KeyError", culprits)


def test_timeouts_without_prefixes_or_line_breaks(explain):
    assert explain(re.sub(r"\[rank\d]:|\n", " ", TIMEOUTS))["culprit_ranks"] == [2]


def test_a_time_limit_in_one_file_does_not_hide_an_exception_in_another(explain):
    assert explain("CANCELLED AT 2026 DUE TO TIME LIMIT\n", KEY)["culprit_ranks"] == [2]


@pytest.mark.parametrize(
    "log",
    [
        "CUDA out of memory, skipping this batch\n",
        NO_IPV6,
        "NCCL WARN Call to ibv_open_device failed\n",
        SLOW_STORE + STEPS,
        "No heartbeat was sent: RendezvousTimeoutError.\n" + STEPS,
        "`Trainer.fit` stopped: `max_epochs=3` reached.\n" + LOST_STORE,
        bare("OSError: x") + "`Trainer.fit` stopped: `max_epochs=3` reached.\n",
        bare("OSError: x") + "".join(f"\r|## | {done}/30 [00:01]" for done in range(30)),
        (bare("OSError: x") + "step 1\n") * 3 + STEPS,
        "Exception ignored in: <function f>\n" + bare("queue.Empty"),
        "--- Logging error ---\n" + bare("ValueError: closed file"),
        "upload: DeadlineExceeded, will try again\n",
        "uncorrectable ECC errors: 0\n",
    ],
    ids=itertools.count(),
)
def test_the_noise_of_a_healthy_job_is_no_failure(explain, log):
    assert "shows no failure" in explain(log, as_json=False)


def test_a_chain_of_exceptions_is_one_failure(explain):
    chain = raised(1, "KeyError: 1") + "[rank1]: During handling of the above exception, another exception occurred:\n"
    assert explain(chain + raised(1, "ValueError: no such key"))["error_type"] == "ValueError"


def test_local_ranks_and_slurm_tasks_are_not_taken_for_global_ranks(explain):
    local = raised(2, "KeyError: 1").replace("[rank2]: ", "1: [default2]:")
    assert explain(local)["summary"] == "local rank 2 raised KeyError: 1"
    assert explain(local + each_line("1: {}".format)(root_cause(6, 2, 1)).decode())["culprit_ranks"] == [6]
    assert explain("1: [default0]:" + timeout(4) + "srun: error: b: task 0: Killed\n")["culprit_ranks"] == []


def test_one_file_for_each_rank(explain):
    logs = [raised(0, error).replace("[rank0]: ", "") for error in (PEER, "KeyError: 1")]
    assert explain(*logs, names=["rank_0.log", "rank_1.log"])["culprit_ranks"] == [1]


def test_standard_input_and_a_compressed_log_that_is_cut_short(capsys, monkeypatch):
    data = gzip.compress((raised(1, "KeyError: 1") + random.Random(0).randbytes(9999).hex()).encode())
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BufferedReader(io.BytesIO(data[:-100]))))
    assert main(["explain", "-"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("rank 1 raised KeyError") and "stdin is cut short" in printed


@pytest.mark.parametrize("block", [977, 4096])
def test_blocks_change_neither_the_verdict_nor_the_line_numbers(explain, monkeypatch, block):
    log = STEPS * 500 + CASES["exception"][0] + "idle\n" * 40_000
    whole = explain(log)
    monkeypatch.setattr(scanner, "_BLOCK_BYTES", block)
    assert explain(log) == whole and whole["quotes"][0]["line"] == 15_034


def test_a_flood_of_warnings_hides_no_later_error(explain):
    assert explain("WARNING retrying after TimeoutError: slow\n" * 150_000 + raised(1, "KeyError: 1"))[
        "culprit_ranks"
    ] == [1]


@pytest.mark.parametrize(
    ("log", "answer"),
    [
        (b"", "is empty"),
        (random.Random(0).randbytes(100_000), "binary data"),
        (STEPS + "INFO no ValueError: all well\nValueError: only a message\n", "shows no failure"),
        (raised(0, "OSError: once") + STEPS, "went on after"),
    ],
    ids=["empty", "binary", "healthy", "survived"],
)
def test_a_log_without_a_failure_gets_a_plain_answer(explain, log, answer):
    assert answer in explain(log, as_json=False)
    assert (explain(log)["kind"], explain(log)["culprit_ranks"]) == ("unknown", [])


def test_a_logs_text_drives_no_terminal_and_shows_no_secret(explain):
    printed = explain(raised(1, "OSError: \x1b]0;title\x07 https://me:hunter2@host/x"), as_json=False)
    assert "\x1b" not in printed and "hunter2" not in printed and "title" in printed


@pytest.mark.parametrize("command", ["explain", "status", "report"])
def test_a_path_that_is_not_there_is_an_error(tmp_path, capsys, command):
    assert main([command, str(tmp_path / "nothing")]) == 2
    assert "nothing" in capsys.readouterr().err

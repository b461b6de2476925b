"""What failures look like in a log. To teach the reader another one, add a row.

The first row that matches a line counts. A pattern may name the groups `rank` (global), `ranks`, `local` (a local
rank), `task` (Slurm's), `host`, `pid`, `status` and any that its `what` uses.
"""

import re
from typing import Literal, NamedTuple

from lightning_resilience.diagnosis.incident import Kind

#: A `cause` needs nothing before it. A `report` of a death is one unless a timeout came first. A `timeout` or a
#: `loss` of a peer is what waiters see. A `hint` counts only if nothing else is known, and an `echo` never does.
Role = Literal["cause", "report", "timeout", "loss", "hint", "echo"]


class Signature(NamedTuple):
    name: str
    role: Role
    kind: Kind
    #: Every matching line holds one of these. Searching for plain text is what makes the reader fast.
    anchors: tuple[str, ...]
    pattern: re.Pattern[str]
    #: Follows "rank 3 (host)".
    what: str
    remedy: str


def _row(name: str, role: Role, kind: Kind, anchors: str, pattern: str, what: str = "", remedy: str = "") -> Signature:
    return Signature(name, role, kind, tuple(anchors.split("|")), re.compile(pattern), what, remedy)


_COLLECT = (
    "Next time keep every rank's output (torchrun --tee 3, srun --label), and add ResilienceCallback, which records "
    "each rank's stack."
)
_HOST_MEMORY = "Look for the kernel's message with `dmesg -T`. Use fewer loader workers, or ask for more memory."

SIGNATURES = [
    _row(
        "our verdict", "cause", "unknown", "[resilience] ",
        r"\[resilience\] (?P<verdict>(?:ranks? (?P<ranks>\d[\d, -]{0,200}?)|the ranks|no rank) (?:\((?P<host>[^)]{1,200})\) )?"
        r"(?P<deed>died|exited|hung|raised|fell out of step|stopped answering|and the store|received SIG|made progress).*)",
        remedy="The run's folder has more: pass that in place of the log.",
    ),
    _row("our other lines", "echo", "unknown", "[resilience] ", r"\[resilience\] "),
    _row(
        "device memory", "cause", "exception", "out of memory",
        r"(?:CUDA|HIP|MPS backend)(?: error:| failure 2)? '?out of memory|Cuda failure.{0,5}'out of memory'",
        "ran out of GPU memory", "Lower the batch size, accumulate gradients, or shard the model.",
    ),
    _row(
        "shared memory", "cause", "exception", "Bus error|bus error|shared memory",
        r"killed by signal: Bus error|insufficient shared memory|unable to (?:write to file </torch|allocate shared memory)",
        "lost a DataLoader worker for want of shared memory", "Enlarge /dev/shm (docker --shm-size), or use fewer workers.",
    ),
    _row(
        "full disk", "cause", "exception", "No space left|quota exceeded|PytorchStreamWriter",
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing",
        "could not write, as its disk is full", "Free some space, or keep fewer checkpoints.",
    ),
    _row("a worker ended with its rank", "echo", "unknown", "DataLoader worker", r"DataLoader worker \(pid \d+\) is killed by signal: (?:Terminated|Aborted)"),
    _row(
        "dead worker", "cause", "exception", "DataLoader worker",
        r"DataLoader worker \(pid.{0,200}\) (?P<how>is killed by signal: \w+(?: fault)?|exited unexpectedly)",
        "lost a DataLoader worker, which {how}", "If it was killed, the host's memory is the usual reason. " + _HOST_MEMORY,
    ),
    _row(
        "hardware", "cause", "exception", "ECC error|NVLink error|Xid|off the bus",
        r"uncorrectable (?:ECC|NVLink) error|NVRM: Xid \(|fallen off the bus",
        "met a GPU hardware error (ECC, NVLink or Xid)", "Exclude that node, and show `nvidia-smi -q` to its administrators.",
    ),
    _row(
        "failed node", "cause", "unreachable", "NODE FAILURE|Node failure",
        r"DUE TO NODE FAILURE|Node failure on (?P<host>[\w.-]+)",
        "was lost to a node failure", "Resubmit without that node. `sacct` and `sinfo -R` say more.",
    ),
    _row(
        "time limit", "cause", "preempted", "DUE TO |DeadlineExceeded",
        r"DUE TO TIME LIMIT|DeadlineExceeded",
        "reached its time limit", "Ask for more time, or save and requeue before the end (sbatch --signal).",
    ),
    _row(
        "preemption", "cause", "preempted", "DUE TO |Evicted",
        r"DUE TO (?:PREEMPTION|JOB REQUEUE)|(?:Reason|Status|reason): +Evicted",
        "was preempted", "Resume it from its last checkpoint.",
    ),
    _row(
        "host memory", "cause", "killed", "oom-kill|oom_kill|OOMKilled|Out Of Memory|Out of memory: Kill",
        r"error: (?P<host>[\w.-]+): tasks? (?P<task>\d+)[\d,-]*: Out Of Memory|Detected \d+ oom[-_]kill|OOMKilled|Out of memory: Kill",
        "was killed for using too much host memory", _HOST_MEMORY,
    ),
    _row("crash", "cause", "killed", "Fatal Python error", r"Fatal Python error: (?P<how>Segmentation fault|Bus error|Illegal instruction)", "crashed: {how}", "The lines after it show the stack."),
    _row(
        "mismatch", "cause", "desync", "mismatch between|op.preamble",
        r"Detected mismatch between collectives|op\.preamble\.length <= op\.nbytes",
        "ran a collective that does not match the others'", "Make every rank call the same collectives, in the same order and size.",
    ),
    _row("torchrun's table", "report", "killed", "exitcode", r"(?:host\s*: (?P<host>\S+)\s+)?rank\s*: (?P<rank>\d+) \(local_rank: (?P<local>\d+)\)\s+exitcode\s*: (?P<status>-?\d+) \(pid: (?P<pid>\d+)"),
    _row("torchrun's line", "report", "killed", "exitcode", r"failed \(exitcode: (?P<status>-?\d+)\) local_rank: (?P<local>\d+) \(pid: (?P<pid>\d+)"),
    _row("Lightning's launcher", "report", "killed", "terminated with code", r"\[rank: (?P<rank>\d+)\] Child process with PID \d+ terminated with code (?P<status>-?\d+)"),
    _row("spawn", "report", "killed", "terminated with signal", r"process (?P<local>\d+) terminated with signal (?P<signal>SIG\w+)"),
    _row("srun", "report", "killed", "srun: error", r"srun: error: (?P<host>[\w.-]+): tasks? (?P<task>\d+)[\d,-]*: (?:(?P<signal>Killed|Segmentation fault|Bus error|Aborted)|Exited with exit code (?P<status>\d+))"),
    _row(
        "absent ranks", "timeout", "hang", "monitoredBarrier",
        r"Ranks? (?P<ranks>\d[\d, ]{0,1000}?) failed to pass monitoredBarrier in (?P<ms>\d+)",
    ),
    _row(
        "collective timeout", "timeout", "hang", "Watchdog caught",
        r"\[(?:PG (?:ID )?(?P<group>\d+)[^\]]{0,100})?Rank (?P<member>\d+)\] Watchdog caught collective operation timeout: "
        r"WorkNCCL\((?:SeqNum=(?P<seq>\d+), )?OpType=(?P<op>\w+)(?:, NumelIn=(?P<size>\d+))?.{0,100}?Timeout\(ms\)=(?P<ms>\d+)",
        remedy=_COLLECT,
    ),
    _row("gloo timeout", "timeout", "hang", "Timed out", r"Timed out waiting (?P<ms>\d+)ms for (?:send|recv)", "waited {seconds} s for another rank", _COLLECT),
    _row(
        "rendezvous timeout", "timeout", "hang", "clients joined|RendezvousTimeout|timed out after|initializing process group",
        r"(?P<joined>\d+/\d+) clients joined|RendezvousTimeoutError|client socket has timed out after|Timed out initializing process group",
        "timed out at the rendezvous, since some rank or node never arrived",
        "Check that every node started and can reach MASTER_ADDR, and that the world size is the number of processes.",
    ),
    _row(
        "store timeout", "timeout", "hang", "timed out after|wait timeout|Socket Timeout",
        r"(?:waitForInput: socket .{0,400} timed out|wait timeout) after (?P<ms>\d+)ms|Socket Timeout",
        "waited {seconds} s on the store", "Another rank was late; if it was only slow, raise the timeout. " + _COLLECT,
    ),
    _row(
        "lost store", "loss", "unreachable", "Bytes failed|recvValue|got 0 bytes|shut down too early|RendezvousConnectionError|DistNetworkError|key-value store",
        r"(?:sendBytes|recvBytes|recvValue\w*) failed(?:.{0,200}?remote=\[(?P<store>[^\]]+)\])?|failed to recv, got 0 bytes|has shut down too early"
        r"|RendezvousConnectionError|DistNetworkError: (?!.{0,300}(?:in use|EADDRINUSE))|key-value store.{0,200}(?:reset by peer|Broken pipe)",
        remedy="Its own error is not in this log: read that node's output, and its `dmesg -T`.",
    ),
    _row(
        "network", "hint", "unreachable", "NET/IB|ibv_|No route to host|is unreachable",
        r"NET/IB ?: Got (?:completion|async)|ibv_\w+ failed|No route to host|Network is unreachable",
        "met a network error", "Check the links of both nodes (`ibstat`). A peer that has died looks the same, so read its log too.",
    ),
    _row(
        "lost peer", "loss", "unknown", "by peer|ncclRemoteError|remote process exited|was aborted|ncclSystemError|connectFullMesh",
        r"Connection (?:closed|reset) by peer.{0,400}(?:remote worker|gloo)|gloo.{0,200}(?:closed|reset) by peer|ncclRemoteError"
        r"|remote process exited|NCCL communicator was aborted|ncclSystemError|connectFullMesh",
        "lost the connection to another rank, whose own error is not in the log", _COLLECT,
    ),
    _row("stuck watchdog", "timeout", "hang", "watchdog got stuck", r"watchdog got stuck for (?P<seconds>\d+) seconds", "was stuck in a CUDA or NCCL call for {seconds} s", _COLLECT),
    _row(
        "told to stop", "hint", "preempted", "death signal|got signal|CANCELLED AT|Received SIGTERM",
        r"Received (?:Signals\.)?\w+ death signal|Process \d+ got signal: \d+|CANCELLED AT|Received SIGTERM",
        "was stopped from outside, by a person or a scheduler", "`sacct` or `kubectl describe pod` says by whom.",
    ),
    _row(
        "consequences", "echo", "unknown", "Error",
        r"ChildFailedError|ProcessRaisedException|ProcessExitedException|RendezvousClosedError|watchdog thread terminated|c10::",
    ),
    _row("world size", "echo", "unknown", "MEMBER: |Starting with ", r"(?:MEMBER: \d+/|processes registered\. Starting with )(?P<world>\d{1,6})"),
]  # fmt: skip

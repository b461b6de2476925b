"""The watchdogs and the verdict of many simulated ranks, against a real `TCPStore`.

Each rank has its real `Watchdog`, `ControlStore` and connection, and eight share a host's folder. One process can't
run a thousand watchdogs at their real pace, so the ranks take turns: the load is counted per tick, and the time to the
verdict is that of all ranks' work, one after another.
"""

import os
import resource
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from lightning_resilience._util.processes import ProcessId
from lightning_resilience.comm.control_store import ControlStore
from lightning_resilience.comm.node import Node
from lightning_resilience.comm.store import StoreLink, connect, host_store
from lightning_resilience.diagnosis.evidence import Alarm, Evidence
from lightning_resilience.diagnosis.stacks import Frame
from lightning_resilience.recovery.verdict import agree_on_verdict
from lightning_resilience.watch.collective_log import CollectiveLog
from lightning_resilience.watch.deadlines import Deadlines
from lightning_resilience.watch.phases import Phases
from lightning_resilience.watch.timeouts import Timeouts
from lightning_resilience.watch.watchdog import TICK, Watchdog

PER_HOST, TICKS = 8, 10


class Counting:
    def __init__(self, store, counts, rank):
        self.store, self.counts, self.rank = store, counts, rank

    def __getattr__(self, name):
        self.counts[self.rank] += 1
        return getattr(self.store, name)


def simulate(world_size, folder):
    server, counts, alarms = host_store("127.0.0.1", 0), Counter(), {}
    controls, watchdogs = [], []
    for first in range(0, world_size, PER_HOST):
        (path := folder / f"{world_size}-{first}").mkdir()
        node = Node(path, dict.fromkeys(range(first, first + PER_HOST), ProcessId.of(os.getpid())))
        for rank in node.processes:
            store = Counting(connect("127.0.0.1", server.port), counts, rank)
            controls.append(ControlStore(rank, world_size, node, "job", StoreLink(lambda store=store: store)))
            Phases(node.pages[rank], Deadlines(Timeouts(), fired={}, restartable=True)).enter("train_step")
            hooks = {"on_tick": bool, "on_soft_timeout": bool, "on_alarm": partial(alarms.setdefault, rank)}
            watchdogs.append(
                Watchdog(controls[-1], CollectiveLog(node.file("collectives", rank)), device_is_busy=bool, **hooks)
            )

    def tick():
        for watchdog in watchdogs:
            watchdog._tick(TICK)

    tick()
    counts.clear()
    for watchdog in watchdogs:
        for _ in range(TICKS):
            watchdog._tick(TICK)
    load = max(counts.values()) / (TICKS * TICK)

    culprit = world_size * 2 // 3
    stack = (Frame("data.py", 88, "__getitem__", "blob = client.get(key)"),) * 40

    def evidence_of(rank):
        hangs = rank == culprit
        state = {"waits_in": None if hangs else "all_reduce", "collectives": 10 - hangs, "frames": stack}
        return Evidence(rank, f"node-{rank // PER_HOST}", "responsive", "train_step", 27, 120, 120, **state)

    began = time.monotonic()
    controls[culprit].put_once("alarm", f'["deadline", {culprit}]'.encode())
    tick()
    assert set(alarms.values()) == {Alarm("deadline", culprit)} and len(alarms) == world_size
    evidence = list(map(evidence_of, range(world_size)))
    for control in controls:
        control.put_once(f"evidence.{control.rank}", evidence[control.rank].encode())
    incidents = [
        agree_on_verdict(control, alarms[control.rank], evidence[control.rank]).incident for control in controls
    ]
    seconds = time.monotonic() - began
    assert {(incident.kind, *incident.culprit_ranks) for incident in incidents} == {("hang", culprit)}
    for control in controls:
        control.store.close()
    return load, seconds, incidents[0]


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print("| Ranks | Requests per rank and second | Verdict known to all after | Its lines |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for world_size in (16, 128, 1024):
            load, seconds, incident = simulate(world_size, Path(folder))
            print(f"| {world_size} | {load:.0f} | {seconds:.1f} s | {len(incident.headline())} |", flush=True)
    print(*incident.headline(), sep="\n")


if __name__ == "__main__":
    main()

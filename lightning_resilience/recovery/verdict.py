"""After an alarm: gathers every rank's evidence and agrees on one verdict."""

import json
import time
from dataclasses import replace

from lightning_resilience.comm.control_store import ControlStore
from lightning_resilience.comm.waiting import polls
from lightning_resilience.diagnosis.evidence import Alarm, Evidence, Finding
from lightning_resilience.diagnosis.incident import Incident
from lightning_resilience.diagnosis.verdict import judge
from lightning_resilience.watch.stack_dumps import examine

#: How long a rank may take to see whether it raises the same error as another.
TIME_TO_RAISE = 0.7
_TIME_TO_ANSWER = 1.2
_TIME_FOR_OTHER_HOSTS = 0.5
_TIME_TO_ANSWER_IF_LATE = 0.6
_TIME_TO_JUDGE, _TIME_FOR_EACH_RANK = 4.0, 0.002


def agree_on_verdict(control: ControlStore, alarm: Alarm, own: Evidence) -> Finding:
    if not control.node.was_examined(control.rank):  # a stopped rank that is continued must not say that all is well
        control.put_once(f"evidence.{control.rank}", own.encode())
    if control.claim_on_node("examiner"):
        _examine_absent(control, alarm)
    return Finding.decode(control.agree("finding", lambda: _find(control, alarm).encode(), _time_to_judge(control)))


def _time_to_judge(control: ControlStore) -> float:
    return _TIME_TO_JUDGE + control.world_size * _TIME_FOR_EACH_RANK


def with_overview(control: ControlStore, incident: Incident) -> Incident:
    return replace(incident, ranks=json.loads(control.get("overview") or b"[]"))


def _examine_absent(control: ControlStore, alarm: Alarm) -> None:
    """Give evidence for this host's ranks that are dead, frozen or gone."""
    node = control.node
    absent = list(node.processes)
    for waited in polls(_TIME_TO_ANSWER):
        absent = [rank for rank in absent if not node.read(f"evidence.{rank}")]
        for rank in list(absent):
            state = node.processes[rank].state()
            known_silent = alarm == ("deadline", rank) and waited > _TIME_TO_ANSWER_IF_LATE
            if state in ("exited", "stopped") or node.finished(rank) or known_silent:
                absent.remove(rank)
                _examine(control, rank)
        if not absent:
            return
    for rank in absent:
        _examine(control, rank)


def _examine(control: ControlStore, rank: int) -> None:
    control.put_once(f"evidence.{rank}", examine(control.node, rank).encode())


def _find(control: ControlStore, alarm: Alarm) -> Finding:
    ranks = range(control.world_size)
    found: dict[int, bytes] = {}
    last_news = 0.0
    for waited in polls(_time_to_judge(control) - _TIME_FOR_OTHER_HOSTS):
        if news := control.collect("evidence", [rank for rank in ranks if rank not in found]):
            found, last_news = found | news, waited
        # A large job's evidence takes longer to pass through the store, but keeps coming.
        if waited > max(_TIME_TO_ANSWER, last_news) + _TIME_FOR_OTHER_HOSTS:
            break
        store_is_lost = control.store is not None and control.store.lost
        if all(rank in found for rank in (control.node.processes if store_is_lost else ranks)):
            break
    evidence = [Evidence.decode(found[rank]) for rank in sorted(found)]
    lost_store_host = 0 if control.store and not control.store.answers else None
    incident = judge(alarm, evidence, world_size=control.world_size, now=time.time(), lost_store_host=lost_store_host)
    present = [rank for rank in evidence if rank.condition != "finished"]
    control.put("overview", json.dumps(incident.ranks).encode())  # apart, since every rank reads the finding
    return Finding(
        replace(incident, ranks=[]),
        responsive=[rank.rank for rank in evidence if rank.condition == "responsive"] or [control.rank],
        newest_snapshot=max(rank.snapshot for rank in evidence),
        oldest_left_snapshot=min((rank.snapshot for rank in present if rank.condition != "responsive"), default=None),
        step=max(rank.step for rank in evidence),
        collectives=min((rank.collectives for rank in evidence if rank.raised), default=0),
        unanimous=incident.kind == "exception" and len(evidence) == len(ranks) and all(r.raised for r in present),
    )

"""After an alarm: gathers every rank's evidence and agrees on one verdict."""

import json
import time
from dataclasses import replace
from typing import NamedTuple

from lightning_resilience.diagnosis.evidence import Alarm, Evidence
from lightning_resilience.diagnosis.incident import Incident
from lightning_resilience.diagnosis.verdict import judge
from lightning_resilience.watch.board import Board, polls

#: How long a rank may take to see whether it raises the same error as another.
TIME_TO_RAISE = 0.7
_TIME_TO_ANSWER = 1.2
_TIME_FOR_OTHER_HOSTS = 0.5
_TIME_TO_ANSWER_IF_LATE = 0.6
_TIME_TO_JUDGE, _TIME_FOR_EACH_RANK = 4.0, 0.002


class Finding(NamedTuple):
    incident: Incident
    #: The ranks that gave their own evidence, in order. The first speaks for the job.
    responsive: list[int]
    #: The newest bookmark that any rank has begun, and the oldest that an unresponsive rank has left.
    newest_bookmark: int
    oldest_left_bookmark: int | None
    #: The most steps that any rank has finished.
    step: int
    #: The fewest collectives that a rank which raised has begun. Any later one will never complete.
    collectives: int
    #: Whether every rank that is still in the call raised an error of its own.
    unanimous: bool

    def encode(self) -> bytes:
        return json.dumps([self.incident.encode().decode(), *self[1:]]).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Finding":
        incident, *rest = json.loads(data)
        return cls(Incident.decode(incident), *rest)


def inquire(board: Board, alarm: Alarm, own: Evidence) -> Finding:
    if not board.node.was_examined(board.rank):  # a stopped rank that is continued must not answer as if all were well
        board.put_once(f"evidence.{board.rank}", own.encode())
    if board.claim_on_node("examiner"):
        _examine_absent(board, alarm)
    return Finding.decode(board.agree("finding", lambda: _find(board, alarm).encode(), _time_to_judge(board)))


def _time_to_judge(board: Board) -> float:
    return _TIME_TO_JUDGE + board.world_size * _TIME_FOR_EACH_RANK


def with_overview(board: Board, incident: Incident) -> Incident:
    return replace(incident, ranks=json.loads(board.get("overview") or b"[]"))


def _examine_absent(board: Board, alarm: Alarm) -> None:
    """Give evidence for this host's ranks that are dead, frozen or gone."""
    node = board.node
    absent = list(node.processes)
    for waited in polls(_TIME_TO_ANSWER):
        absent = [rank for rank in absent if not node.read(f"evidence.{rank}")]
        for rank in list(absent):
            state = node.processes[rank].state()
            known_silent = alarm == ("deadline", rank) and waited > _TIME_TO_ANSWER_IF_LATE
            if state in ("exited", "stopped") or node.finished(rank) or known_silent:
                absent.remove(rank)
                _examine(board, rank)
        if not absent:
            return
    for rank in absent:
        _examine(board, rank)


def _examine(board: Board, rank: int) -> None:
    board.put_once(f"evidence.{rank}", board.node.examine(rank).encode())


def _find(board: Board, alarm: Alarm) -> Finding:
    ranks = range(board.world_size)
    found: dict[int, bytes] = {}
    last_news = 0.0
    for waited in polls(_time_to_judge(board) - _TIME_FOR_OTHER_HOSTS):
        if news := board.collect("evidence", [rank for rank in ranks if rank not in found]):
            found, last_news = found | news, waited
        # A large job's evidence takes longer to pass through the store, but keeps coming.
        if waited > max(_TIME_TO_ANSWER, last_news) + _TIME_FOR_OTHER_HOSTS:
            break
        store_is_lost = board.store is not None and board.store.lost
        if all(rank in found for rank in (board.node.processes if store_is_lost else ranks)):
            break
    evidence = [Evidence.decode(found[rank]) for rank in sorted(found)]
    lost_store_host = 0 if board.store and not board.store.answers else None
    incident = judge(alarm, evidence, world_size=board.world_size, now=time.time(), lost_store_host=lost_store_host)
    present = [rank for rank in evidence if rank.condition != "finished"]
    board.put("overview", json.dumps(incident.ranks).encode())  # apart, since every rank reads the finding
    return Finding(
        replace(incident, ranks=[]),
        responsive=[rank.rank for rank in evidence if rank.condition == "responsive"] or [board.rank],
        newest_bookmark=max(rank.bookmark for rank in evidence),
        oldest_left_bookmark=min((rank.bookmark for rank in present if rank.condition != "responsive"), default=None),
        step=max(rank.step for rank in evidence),
        collectives=min((rank.collectives for rank in evidence if rank.raised), default=0),
        unanimous=incident.kind == "exception" and len(evidence) == len(ranks) and all(r.raised for r in present),
    )

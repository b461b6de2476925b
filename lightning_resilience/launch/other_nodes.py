"""What one node's agent has to do with the others. Their ranks meet in the rendezvous, so agents need no rounds."""

import json
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from lightning_resilience.checkpoint.rank_states import RankStates
from lightning_resilience.comm.control_store import ControlStore
from lightning_resilience.comm.node import Node
from lightning_resilience.comm.stalls import polls_while_moving
from lightning_resilience.comm.store import StoreLink, connect
from lightning_resilience.comm.waiting import polls
from lightning_resilience.diagnosis.evidence import Alarm, Evidence
from lightning_resilience.launch.result import AttemptResult
from lightning_resilience.state.slots import Slots
from lightning_resilience.watch.deadlines import STOCK_TIMEOUT

_TIME_BETWEEN_LOOKS = 0.5
_TIME_FOR_A_VERDICT = 8.0
# How long the store's agent stays for the others: after a failure, and after a script that may still be at work.
_TIME_TO_LEAVE, _TIME_TO_FINISH = 10.0, 300.0


class OtherNodes:
    """One for each attempt, since a connection to a host that has vanished never breaks."""

    def __init__(self, address: tuple[str, int], node: int, nodes: int, world_size: int) -> None:
        self._address, self._node, self._nodes, self._world_size = address, node, nodes, world_size
        self._store = StoreLink(partial(connect, *address), "agents")
        self._looked = 0.0

    def given_up(self) -> tuple[int, int] | None:
        """The node whose agent has ended the job, and its exit status."""
        if time.monotonic() - self._looked < _TIME_BETWEEN_LOOKS:
            return None
        self._looked = time.monotonic()
        found = self._store.get(["given-up"])
        return tuple(json.loads(found[0])) if found and found[0] else None

    def leave(self, status: int, is_interrupted: Callable[[], bool]) -> None:
        if status:
            self._store.put_once("given-up", json.dumps([self._node, status]).encode())
        self._store.put(f"left.{self._node}", b"1")
        others = [f"left.{node}" for node in range(self._nodes) if node != self._node or self._node]
        for _ in polls(0 if self._node else _TIME_TO_LEAVE if status else _TIME_TO_FINISH):
            if all(self._store.get(others) or [b""]) or is_interrupted():
                break

    def close(self) -> None:
        self._store.close()

    def speak_for(self, node: Node, alarm: Alarm, evidence: Sequence[Evidence]) -> "NodeProxy":
        token = (node.read("token") or b"").decode()
        store = StoreLink(partial(connect, *self._address))
        return NodeProxy(ControlStore(evidence[0].rank, self._world_size, node, token, store), alarm, evidence)


class NodeProxy(threading.Thread):
    """Gives the evidence and the states of a node on which no rank can, and learns how the attempt ends."""

    def __init__(self, control: ControlStore, alarm: Alarm, evidence: Sequence[Evidence]) -> None:
        super().__init__(name="resilience-node-proxy", daemon=True)
        self._control, self._alarm, self._evidence = control, alarm, evidence
        #: Stays None if no other node gives a verdict.
        self.result: AttemptResult | None = None
        self.start()

    def run(self) -> None:
        control = self._control
        sent: set[str] = set()
        assert control.store is not None
        with suppress(OSError):
            for rank in self._evidence:
                control.put_once(f"evidence.{rank.rank}", rank.encode())
            control.put_once("alarm", json.dumps(self._alarm).encode())
            for waited in polls_while_moving(control, ["recovering"], STOCK_TIMEOUT):
                found = control.get_many(["finding", "plan-final", "plan-next", "over"])
                for key in found.keys() & {"plan-final", "plan-next"} - sent:
                    sent.add(key)
                    if plan := json.loads(found[key]):
                        RankStates(control, Slots(control.node, control.rank)).send(plan[0], wait=False)
                if "over" in found:
                    self.result = AttemptResult.decode(found["over"])
                if self.result or control.store.lost or (waited > _TIME_FOR_A_VERDICT and "finding" not in found):
                    break
        control.store.close()

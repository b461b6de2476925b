"""One rank speaks to the store for its host, and passes on what it hears through the host's folder."""

import json
import time
import zlib
from collections.abc import Sequence

from lightning_resilience.comm import heartbeat
from lightning_resilience.comm.control_store import TICK, ControlStore
from lightning_resilience.comm.heartbeat import Heartbeat

NEWS_KEY = "news-wait-state"
#: The topics of `ControlStore.report`, each with a key that changes whenever some host's reports do, if it needs one.
TOPICS = {"status": None, "pace": None, "wait-state": NEWS_KEY}
_TIME_TO_TAKE_OVER = 0.5


class Uplink:
    """Belongs to the watchdog. No rank is elected: whichever finds the host's last exchange overdue makes the next."""

    def __init__(self, control: ControlStore) -> None:
        assert control.store is not None
        self._control, self._node, self._store = control, control.node, control.store
        leaders = control.leaders
        self._next_host = leaders[(leaders.index(control.leader) + 1) % len(leaders)]
        self._sent: dict[str, dict[int, str]] = {}
        self._passed_on: dict[str, bytes] = {}
        self._has_spoken = control.rank == control.leader
        self._pulse = b""
        self.speaks = False

    @property
    def neighbour(self) -> tuple[int, Heartbeat | None]:
        """The rank that speaks for the next host."""
        rank, _, page = self._pulse.partition(b" ")
        return int(rank or self._next_host), heartbeat.decode(page)

    def tick(self, keys: Sequence[str]) -> None:
        """In its turn, write once and read once. New values of `keys` then appear in the host's folder."""
        control, node, now = self._control, self._node, time.monotonic()
        speaker, last = json.loads(node.read("uplink") or b"[-1, null]")
        place = sum(rank < control.rank and not node.finished(rank) for rank in node.processes)
        turn = control.interval + (_TIME_TO_TAKE_OVER + place * TICK if place else -TICK / 2)
        self.speaks = speaker == control.rank
        if last is None and place:
            node.write_once("uplink", json.dumps([-1, now]).encode())
        elif last is None or now - last >= turn:
            node.write("uplink", json.dumps([control.rank, now]).encode())
            self.speaks = self._has_spoken = True
            self.send()
            self._receive(keys)

    def send(self) -> None:
        """A rank that has ever spoken also sends its last page, or the next host might take its leaving for a hang."""
        if not self._store.answers:
            return
        control, values = self._control, {}
        if self._has_spoken:
            values[f"pulse.{control.leader}"] = b"%d %s" % (control.rank, self._node.pages[control.rank].raw())
        for topic, news in TOPICS.items():
            if (reports := control.reports_here(topic)) != self._sent.get(topic, {}):
                self._sent[topic] = reports
                bundle = zlib.compress(json.dumps(list(reports.items())).encode())
                values[f"{topic}-of-host.{control.leader}"] = bundle
                if news:
                    values[news] = f"{control.rank} {time.monotonic()}".encode()
        if values:
            self._store.put_many({control.store_key(key): value for key, value in values.items()})

    def _receive(self, keys: Sequence[str]) -> None:
        wanted = [self._control.store_key(key) for key in (f"pulse.{self._next_host}", *keys)]
        self._pulse, *values = self._store.get(wanted) or [b""]
        for key, value in zip(keys, values, strict=False):
            if value and value != self._passed_on.get(key):
                self._passed_on[key] = value
                self._node.write(key, value)

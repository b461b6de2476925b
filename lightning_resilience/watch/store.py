"""Connections to a c10d store that can't block their caller."""

import ipaddress
import queue
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from torch.distributed import TCPStore

T = TypeVar("T")

_PREFIX = "lightning_resilience/"
_PATIENCE = 0.5
_CLIENT_TIMEOUT = timedelta(minutes=30)


def host_store(address: str, port: int) -> TCPStore:
    """Start a store. For a job on one host it listens on loopback alone, since it has no authentication."""
    descriptor = None
    if _is_loopback(address):
        listener = socket.create_server((address, port), backlog=socket.SOMAXCONN)
        port, descriptor = listener.getsockname()[1], listener.detach()
    return TCPStore(
        address,
        port,
        is_master=True,
        timeout=_CLIENT_TIMEOUT,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=descriptor,
    )


def connect(address: str, port: int) -> TCPStore:
    """Raise `OSError` at once if nothing listens there. torch would retry, slowly and noisily."""
    socket.create_connection((address, port), timeout=5).close()
    return TCPStore(address, port, timeout=_CLIENT_TIMEOUT, wait_for_workers=False)


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.IPv4Address(address).is_loopback
    return False


class StoreLink:
    """Talks to the store from a thread of its own: a call to a frozen host would never return.

    While the store does not answer, reads return None. A missing key reads as empty bytes.
    """

    def __init__(self, open_store: Callable[[], Any]) -> None:
        self.lost = False
        self._open_store = open_store
        self._store: Any = None
        self._known_keys: set[str] = set()
        self._late: Future[Any] | None = None
        self._requests: queue.SimpleQueue[tuple[Callable[[Any], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="resilience-store", daemon=True)
        self._thread.start()

    @property
    def answers(self) -> bool:
        return not self.lost and (self._late is None or self._late.done())

    def put(self, key: str, value: bytes) -> None:
        self._submit(lambda store: store.set(_PREFIX + key, value))

    def add(self, key: str, amount: int) -> None:
        self._submit(lambda store: store.add(_PREFIX + key, amount))

    def get(self, keys: Sequence[str]) -> list[bytes] | None:
        def read(store: Any) -> list[bytes]:
            for key in set(keys) - self._known_keys:
                store.append(_PREFIX + key, "")  # creates it, since `multi_get` would wait for a missing key
                self._known_keys.add(key)
            return list(store.multi_get([_PREFIX + key for key in keys]))

        return self._ask(read)

    def put_once(self, key: str, value: bytes) -> bytes | None:
        """Return the value of whoever wrote `key` first."""
        return self._ask(lambda store: bytes(store.compare_set(_PREFIX + key, "", value)))

    def close(self) -> None:
        """Send what is queued, if the store takes it."""
        self._requests.put(None)
        self._thread.join(2 * _PATIENCE if self.answers else 0)

    def _submit(self, request: Callable[[Any], T]) -> "Future[T | None]":
        answer: Future[T | None] = Future()
        self._requests.put((request, answer))
        return answer

    def _ask(self, request: Callable[[Any], T]) -> T | None:
        if not self.answers:
            return None
        answer = self._submit(request)
        try:
            return answer.result(_PATIENCE)
        except FutureTimeout:
            self._late = answer
            return None

    def _serve(self) -> None:
        while item := self._requests.get():
            request, answer = item
            result = None
            try:
                if not self.lost:
                    self._store = self._store or self._open_store()
                    result = request(self._store)
            except OSError:
                pass  # not up yet
            except RuntimeError:
                self.lost = True  # a client never reconnects, and each further try prints a C++ stack
            answer.set_result(result)
        self._store = None

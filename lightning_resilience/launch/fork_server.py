"""A process that has the libraries imported and nothing else, and forks the ranks of each attempt."""

import gc
import multiprocessing
import os
import signal
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from lightning_resilience._util.console import flush_console
from lightning_resilience._util.processes import adopt_orphans, die_with_parent
from lightning_resilience.comm.scratch import remove_scratch
from lightning_resilience.comm.waiting import polls
from lightning_resilience.launch.rank import RankSpec
from lightning_resilience.launch.result import SHORT_GRACE

# These reach the whole process group. The server has to outlive them, to clean up.
_GROUP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


class ForkServer:
    """The agent's end."""

    def __init__(self, connection: Connection, pid: int) -> None:
        self._connection, self._pid = connection, pid

    def start_ranks(self, specs: list[RankSpec]) -> list[int]:
        return list(self._ask("start", specs))

    def exits(self) -> dict[int, int]:
        """The exit status of each rank that has ended."""
        return dict(self._ask("poll"))

    def signal_ranks(self, number: int, ranks: list[int]) -> None:
        self._ask("signal", number, ranks)

    def end_all(self) -> None:
        """Kill the ranks and all that they started."""
        self._ask("end")

    def close(self) -> None:
        with suppress(OSError, EOFError):
            self._ask("quit")
        os.waitpid(self._pid, 0)

    def _ask(self, *request: object) -> Any:
        self._connection.send(request)
        return self._connection.recv()


def split(scratch: Path) -> ForkServer | RankSpec:
    """Returns in the agent with the server, and later in each forked rank with what it is to run."""
    agent_end, server_end = multiprocessing.Pipe()
    flush_console()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _GROUP_SIGNALS)
    if pid := os.fork():
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        server_end.close()
        return ForkServer(agent_end, pid)
    agent_end.close()
    return _Server(server_end, scratch).serve()._replace(signal_mask=set(mask))


class _Server:
    """The server's end, and the parent of the ranks."""

    def __init__(self, connection: Connection, scratch: Path) -> None:
        self._connection, self._scratch = connection, scratch
        self._pid = os.getpid()
        self._ranks: list[int] = []

    def serve(self) -> RankSpec:
        """Returns only in a rank."""
        adopt_orphans()
        gc.freeze()  # or the first collection in a rank would copy every page of the imported libraries
        try:
            while (request := self._connection.recv())[0] != "quit":
                if request[0] == "start" and (spec := self._fork(request[1])):
                    return spec
                self._connection.send(self._answer(*request))
        except (EOFError, OSError):  # the agent was killed: let the ranks save if they are quick
            self._signal(signal.SIGTERM, list(range(len(self._ranks))))
            for _ in polls(SHORT_GRACE):
                if len(self._exits()) == len(self._ranks):
                    break
            self._end_all()
        remove_scratch(self._scratch)
        os._exit(0)

    def _answer(self, command: str, *arguments: Any) -> object:
        if command == "signal":
            self._signal(*arguments)
        elif command == "end":
            self._end_all()
        return self._ranks if command == "start" else self._exits()

    def _fork(self, specs: list[RankSpec]) -> RankSpec | None:
        for spec in specs:
            if (pid := os.fork()) == 0:
                die_with_parent(self._pid)
                self._connection.close()
                return spec
            self._ranks.append(pid)
        return None

    def _signal(self, number: int, ranks: list[int]) -> None:
        for rank in ranks:
            if rank < len(self._ranks):
                os.kill(self._ranks[rank], number)

    def _exits(self) -> dict[int, int]:
        """Ranks stay zombies until the attempt ends: their pids can't be reused, and peers can read their status."""
        look = os.WEXITED | os.WNOHANG | os.WNOWAIT
        with suppress(ChildProcessError):
            while (orphan := os.waitid(os.P_ALL, 0, look)) and orphan.si_pid not in self._ranks:
                os.waitpid(orphan.si_pid, 0)
        ended = {rank: info for rank, pid in enumerate(self._ranks) if (info := os.waitid(os.P_PID, pid, look))}
        return {rank: info.si_status * (1 if info.si_code == os.CLD_EXITED else -1) for rank, info in ended.items()}

    def _end_all(self) -> None:
        self._ranks = []
        for _ in polls(60):  # a process in an uninterruptible wait may never go
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            descendants = psutil.Process().children(recursive=True)
            if not descendants:
                return
            for process in descendants:
                with suppress(psutil.Error):
                    process.kill()

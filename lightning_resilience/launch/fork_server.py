"""The parent of every rank. It has the libraries imported and nothing else, and holds the ranks' templates."""

import gc
import importlib
import os
import signal
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from lightning_resilience._util.processes import adopt_orphans, die_with_parent
from lightning_resilience.comm.scratch import remove_scratch
from lightning_resilience.comm.waiting import polls
from lightning_resilience.launch.job import Job
from lightning_resilience.launch.rank import RankSpec, run_from_top
from lightning_resilience.launch.result import SHORT_GRACE
from lightning_resilience.launch.templates import Templates
from lightning_resilience.runs.handoff import write_all_home
from lightning_resilience.sync import head_start

#: These reach the whole process group. The server has to outlive them, to clean up.
GROUP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


class ForkServer:
    """The agent's end."""

    def __init__(self, connection: Connection, pid: int) -> None:
        self._connection, self._pid = connection, pid

    def start_ranks(self, specs: list[RankSpec], *, leave_templates: bool) -> list[int]:
        return list(self._ask("start", specs, leave_templates))

    def stand_by(self) -> None:
        """A restart is likely."""
        self._ask("stand by")

    def drop_templates(self) -> bool:
        """So that the next attempt runs the script from its top. False if it would have anyway."""
        return bool(self._ask("drop"))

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
        with suppress(ChildProcessError):  # the script has ignored SIGCHLD
            os.waitpid(self._pid, 0)

    def _ask(self, *request: object) -> Any:
        self._connection.send(request)
        return self._connection.recv()


def main(settings: str, to_agent: str, to_template: str | None = None) -> None:
    """Exits in the server, and returns in a rank whose script has ended."""
    adopt_orphans()
    job = Job.decode(settings)
    for module in job.preload:
        importlib.import_module(module)
    templates = Templates(job.ranks, inherited_connection(to_template) if to_template else None)
    spec, to_server, is_first = _Server(inherited_connection(to_agent), Path(job.scratch), templates).serve()
    run_from_top(job, spec, to_server, seeks_hazard=job.seeks_hazard and is_first)


def inherited_connection(descriptor: str) -> Connection:
    os.set_inheritable(int(descriptor), False)
    return Connection(int(descriptor))


def _wake_agent(number: int, frame: object) -> None:
    with suppress(OSError):  # the agent has gone
        os.kill(os.getppid(), number)


class _Server:
    """The server's end."""

    def __init__(self, connection: Connection, scratch: Path, templates: Templates) -> None:
        self._connection, self._scratch, self._templates = connection, scratch, templates
        self._pid = os.getpid()
        self._ranks: list[int] = []
        self._attempts = 0

    def serve(self) -> tuple[RankSpec, Connection | None, bool]:
        """Returns only in a rank that is to run the script, and says whether that is in the first attempt."""
        gc.freeze()  # or the first collection in a rank would copy every page of the imported libraries
        gc.enable()
        inherited = signal.signal(signal.SIGCHLD, _wake_agent) or signal.SIG_DFL
        try:
            while (request := self._connection.recv())[0] != "quit":
                if request[0] == "start" and (started := self._start(*request[1:])):
                    signal.signal(signal.SIGCHLD, inherited)
                    return *started, self._attempts == 1
                self._connection.send(self._answer(*request))
        except (EOFError, OSError):  # the agent was killed: let the ranks save if they are quick
            self._signal(signal.SIGTERM, list(range(len(self._ranks))))
            for _ in polls(SHORT_GRACE):
                if len(self._exits()) == len(self._ranks):
                    break
            self._end_all()
        self._templates.drop(wait=True)
        write_all_home(self._scratch)
        remove_scratch(self._scratch)
        os._exit(0)

    def _answer(self, command: str, *arguments: Any) -> object:
        self._templates.listen()
        if command == "drop":
            return self._templates.drop()
        if command == "signal":
            self._signal(*arguments)
        elif command == "stand by":
            self._templates.stand_by()
        elif command == "end":
            self._end_all()
        return self._ranks if command == "start" else self._exits()

    def _start(self, specs: list[RankSpec], leave_templates: bool) -> tuple[RankSpec, Connection | None] | None:
        self._attempts += 1
        if (forks := self._templates.fork(specs, is_first=self._attempts == 1)) is None:
            self._end_all()
            head_start.stop_replay()  # rank 0 runs its start-up beside the others
        self._ranks = forks or []
        for spec in specs[len(self._ranks) :]:
            to_server = self._templates.invite(spec.rank) if leave_templates else None
            if (pid := os.fork()) == 0:
                die_with_parent(self._pid)
                self._connection.close()
                self._templates.disown()
                return spec, to_server
            if to_server:
                to_server.close()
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
            descendants = set(psutil.Process().children(recursive=True)) - self._templates.processes
            if not descendants:
                return
            for process in descendants:
                with suppress(psutil.Error):
                    process.kill()

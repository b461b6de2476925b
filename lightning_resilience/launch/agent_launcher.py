"""A rank that our agent has forked."""

import os
from pathlib import Path

from lightning_resilience._util.files import read_bytes, write_bytes
from lightning_resilience._util.processes import ProcessId
from lightning_resilience._util.this_process import PROCESS
from lightning_resilience.launch.launcher import Cluster, Launcher, Place, main_address
from lightning_resilience.launch.result import AttemptResult
from lightning_resilience.runs.run_folder import RunFolder


class AgentLauncher(Launcher):
    """Our agent, which learns what its ranks do from the files in the attempt's scratch folder."""

    restarts = remembers = counts_interrupts = speaks_last = True

    def __init__(self, folder: Path, store_address: tuple[str, int], world_size: int, first_rank: int) -> None:
        self.world_size, self.first_rank = world_size, first_rank
        self.folder = folder
        self._agent = os.getpid()
        self.store_address = store_address

    @classmethod
    def detect(cls, cluster: Cluster) -> Launcher | None:
        """A Trainer that uses only some of the job's ranks, such as a test on rank 0 after `fit`, is on its own."""
        agent = PROCESS.agent
        return agent if agent is None or agent.world_size == cluster.world_size else Launcher()

    @classmethod
    def place(cls) -> Place | None:
        if (agent := PROCESS.agent) is None:
            return None
        return Place(agent.first_rank + int(os.environ["LOCAL_RANK"]), agent.world_size, main_address())

    @property
    def job(self) -> int:
        return self._agent

    def call_folder(self, call: int) -> Path:
        return self.folder / f"call-{call}"

    def scratch(self, token: str, call: int, owners: list[ProcessId]) -> Path:
        self.call_folder(call).mkdir(exist_ok=True)
        return self.call_folder(call)

    def enter_call(self, rank: int, call: int) -> None:
        write_bytes(self.folder / f"calling.{rank}", str(call).encode())

    def leave_call(self, rank: int) -> None:
        (self.folder / f"calling.{rank}").unlink(missing_ok=True)

    def call_of(self, rank: int) -> int | None:
        """The Trainer call that the rank is in, or died in."""
        call = read_bytes(self.folder / f"calling.{rank}")
        return None if call is None else int(call)

    def note_run_folder(self, folder: RunFolder, rank: int) -> None:
        write_bytes(self.folder / "run-folder", folder.encode().encode())

    def note_request_to_stop(self) -> None:
        write_bytes(self.folder / "asked-to-stop", b"")

    def was_asked_to_stop(self) -> bool:
        return read_bytes(self.folder / "asked-to-stop") is not None

    def run_folder(self) -> RunFolder | None:
        found = read_bytes(self.folder / "run-folder")
        return None if found is None else RunFolder.decode(found)

    def report(self, result: AttemptResult) -> None:
        write_bytes(self.folder / "ending", result.encode())

    def result(self) -> AttemptResult | None:
        data = read_bytes(self.folder / "ending")
        return None if data is None else AttemptResult.decode(data)

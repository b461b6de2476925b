"""Who started this rank and would restart it: our agent, torchrun, or nobody."""

import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from lightning_resilience._util.console import say
from lightning_resilience._util.files import write_whole
from lightning_resilience._util.processes import ProcessId
from lightning_resilience.comm.node import make_scratch
from lightning_resilience.comm.store import StoreLink
from lightning_resilience.launch.result import AttemptResult
from lightning_resilience.runs.run_folder import RunFolder

SAME_COMMAND = "The same command resumes the run."


class JobStore(Protocol):
    """Values that last from one attempt of a job to the next."""

    @property
    def lost(self) -> bool: ...
    def get(self, keys: Sequence[str]) -> list[bytes] | None: ...
    def put(self, key: str, value: bytes) -> None: ...


class Launcher:
    """The case where nothing restarts the job."""

    restarts = False
    #: The address of a store that outlives the attempt.
    store_address: tuple[str, int] | None = None
    #: Whether a restart can tell that it is one.
    remembers = False
    #: A signal that asks for a stop, beside SIGTERM and SIGINT.
    stop_signal: int | None = None
    counts_interrupts = False
    #: Whether the launcher prints the job's last words, after all ranks are gone.
    speaks_last = False

    @property
    def job(self) -> int:
        """The process that lasts as long as the job."""
        return os.getpid()

    def is_gone(self) -> bool:
        return False

    def job_store(self, store: StoreLink | None) -> JobStore | None:
        return store if self.store_address else None

    def finish_call(self, rank: int) -> None:
        """The call has ended well."""

    def scratch(self, token: str, call: int, owners: list[ProcessId]) -> Path:
        return make_scratch(token, owners)

    def enter_call(self, rank: int, call: int) -> None:
        pass

    def leave_call(self, rank: int) -> None:
        pass

    def note_run_folder(self, folder: RunFolder, rank: int) -> None:
        pass

    def note_request_to_stop(self) -> None:
        pass

    def refusal(self, store: JobStore) -> list[str] | None:
        """The last words of an earlier attempt, if another one would be pointless."""
        return None

    def report(self, result: AttemptResult) -> None:
        """Called on every rank that ends because of an incident."""

    def leave_last_words(self, lines: list[str]) -> None:
        """For a launcher that prints after the ranks do."""

    def say_last_words(self, result: AttemptResult, store: StoreLink | None) -> None:
        """Called on one rank, once the others have exited."""
        resumable = SAME_COMMAND if result.saved_step is not None else ""
        if result.incident.kind != "preempted":
            say(*result.last_words(resumable))
        elif resumable:
            say(resumable)


class Torchrun(Launcher):
    def __init__(self) -> None:
        self._parent = os.getppid()
        used, allowed = (int(os.environ.get(f"TORCHELASTIC_{name}", 0)) for name in ("RESTART_COUNT", "MAX_RESTARTS"))
        self.restarts = used < allowed
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            self.store_address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            self.remembers = True

    @property
    def job(self) -> int:
        return self._parent

    def is_gone(self) -> bool:
        return os.getppid() != self._parent

    def refusal(self, store: JobStore) -> list[str] | None:
        # A worker has no way to tell torchrun not to restart it, so the remaining attempts end before they train.
        found = store.get(["given-up"])
        return json.loads(found[0]) if found and found[0] else None

    def report(self, result: AttemptResult) -> None:
        if result.incident.kind != "preempted":
            self.leave_last_words(result.last_words(""))

    def leave_last_words(self, lines: list[str]) -> None:
        """torchrun has the console's last lines, and fills them from this file."""
        if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
            details = {"py_callstack": "\n".join(lines), "timestamp": str(int(time.time()) - 1)}
            with suppress(OSError), write_whole(Path(path), durable=False) as file:
                file.write(json.dumps({"message": {"message": lines[-1], "extraInfo": details}}).encode())

    def say_last_words(self, result: AttemptResult, store: StoreLink | None) -> None:
        if not self.restarts or result.incident.kind == "preempted":
            return super().say_last_words(result, store)
        if store and self.store_address:
            earlier = store.get(["last-ending"])
            reason = result.failure.hopeless_after(
                AttemptResult.decode(earlier[0]).failure if earlier and earlier[0] else None
            )
            store.put("last-ending", result.encode())
            if reason:
                store.put("given-up", json.dumps(result.last_words(reason)).encode())
            store.get(["last-ending"])  # returns once the store has taken them
            if reason:
                return say(*result.last_words(reason))
        say(*([] if result.announced else [*result.incident.headline(), result.saved]), "torchrun restarts the job.")


class AgentLauncher(Launcher):
    """Our agent, which learns what its ranks do from the files in the attempt's scratch folder."""

    restarts = remembers = True
    counts_interrupts = True
    speaks_last = True

    def __init__(self, folder: Path, store_address: tuple[str, int], world_size: int, first_rank: int) -> None:
        self.world_size, self.first_rank = world_size, first_rank
        self.folder = folder
        self._agent = os.getpid()
        self.store_address = store_address

    @property
    def job(self) -> int:
        return self._agent

    def call_folder(self, call: int) -> Path:
        return self.folder / f"call-{call}"

    def scratch(self, token: str, call: int, owners: list[ProcessId]) -> Path:
        self.call_folder(call).mkdir(exist_ok=True)
        return self.call_folder(call)

    def enter_call(self, rank: int, call: int) -> None:
        self._write(f"calling.{rank}", str(call).encode())

    def leave_call(self, rank: int) -> None:
        (self.folder / f"calling.{rank}").unlink(missing_ok=True)

    def call_of(self, rank: int) -> int | None:
        """The Trainer call that the rank is in, or died in."""
        call = self._read(f"calling.{rank}")
        return None if call is None else int(call)

    def note_run_folder(self, folder: RunFolder, rank: int) -> None:
        self._write("run-folder", folder.encode().encode())

    def note_request_to_stop(self) -> None:
        """A rank got SIGTERM. If that was during another incident, the verdict does not say so."""
        self._write("asked-to-stop", b"")

    def was_asked_to_stop(self) -> bool:
        return self._read("asked-to-stop") is not None

    def run_folder(self) -> RunFolder | None:
        found = self._read("run-folder")
        return None if found is None else RunFolder.decode(found)

    def report(self, result: AttemptResult) -> None:
        self._write("ending", result.encode())

    def result(self) -> AttemptResult | None:
        data = self._read("ending")
        return None if data is None else AttemptResult.decode(data)

    def _write(self, name: str, data: bytes) -> None:
        with write_whole(self.folder / name, durable=False) as file:
            file.write(data)

    def _read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self.folder / name).read_bytes()
        return None


#: Set in a rank that our agent has forked. Not an environment variable, which the script's children would inherit.
agent: AgentLauncher | None = None


def detect(world_size: int, scheduler: Launcher | None = None) -> Launcher:
    """A Trainer that uses only some of the job's ranks, such as a test on rank 0 after `fit`, is on its own."""
    if agent is not None:
        return agent if world_size == agent.world_size else Launcher()
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE") == str(world_size):
        return Torchrun()
    return scheduler or Launcher()

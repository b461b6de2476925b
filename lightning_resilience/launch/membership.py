"""Brings the ranks together for one Trainer call, and gives them one run folder."""

import atexit
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, NoReturn

from torch.distributed import PrefixStore

from lightning_resilience._compat import torch_private
from lightning_resilience._util.console import say
from lightning_resilience._util.patches import Patches
from lightning_resilience._util.processes import ProcessId, arm_exit_switch
from lightning_resilience.comm.control_store import ControlStore, polls
from lightning_resilience.comm.node import Node
from lightning_resilience.comm.rendezvous import (
    RanksMissing,
    Rendezvous,
    host_rendezvous,
    join_rendezvous,
    solo_rendezvous,
)
from lightning_resilience.comm.store import StoreLink, connect, host_store
from lightning_resilience.diagnosis.verdict import missing_at_startup
from lightning_resilience.launch import launcher as launchers
from lightning_resilience.launch.launcher import JobStore, Launcher
from lightning_resilience.launch.result import AttemptResult
from lightning_resilience.recovery import pending_failure
from lightning_resilience.recovery.shutdown import Shutdown, exit_now
from lightning_resilience.runs.identity import Identity
from lightning_resilience.runs.run_folder import RunFolder
from lightning_resilience.sync.meeting import gave_up
from lightning_resilience.sync.rank_group import RankGroup
from lightning_resilience.watch.deadlines import Deadline
from lightning_resilience.watch.loader_workers import watch_loader_workers
from lightning_resilience.watch.stack_dumps import Pause, enable_dumps

_PARENT_VARIABLE = "LIGHTNING_RESILIENCE_RANK_ZERO"
_TIME_TO_COUNT = timedelta(seconds=3)
_BAD_INPUT = {"OSError": OSError, "ValueError": ValueError}

# What lasts from one Trainer call of this process to the next.
_job_calls = itertools.count()
_hosted_store: Any = None
_open_store: Callable[[], Any] | None = None
_peers: dict[int, ProcessId] = {}
_group_outside_calls: RankGroup | None = None


class Place(NamedTuple):
    """This process's place in the call."""

    rank: int
    world_size: int
    #: Where rank 0 is to host the store. None for a strategy without process groups.
    address: tuple[str, int] | None
    #: If Lightning takes its ranks from Slurm.
    scheduler: Launcher | None = None


class RunChoice(NamedTuple):
    #: None for a call that has no run of its own.
    identity: Identity | None
    #: Takes the process that lasts as long as the job.
    open_folder: Callable[[int], RunFolder]


def introduce_rank_zero() -> None:
    """Lightning's launcher passes our environment on, so its children can tell when we die before they arrive."""
    if "LOCAL_RANK" not in os.environ and "RANK" not in os.environ:
        own = ProcessId.of(os.getpid())
        os.environ[_PARENT_VARIABLE] = f"{own.pid} {own.started}"


@dataclass(frozen=True)
class Membership:
    control: ControlStore
    store: StoreLink | None
    launcher: Launcher
    folder: RunFolder
    #: Which of the job's Trainer calls this is.
    call: int
    #: How often each default deadline has fired in this run.
    fired: dict[str, int]
    #: What the run's record says of its loggers.
    loggers: list[Any]
    #: Whether an earlier attempt of this job has made this call.
    restarted: bool
    pause: Pause

    def retire_folder(self, *, fitting: bool) -> None:
        """On each rank after a healthy call: the same command is to start anew, and the checkpoints can go."""
        address, control, remembers = self.launcher.store_address, self.control, self.launcher.remembers
        self.launcher.finish_call(control.rank)
        if (
            fitting and remembers
        ):  # not a method: a sweep's thousand handlers must not each keep a control store's files open
            atexit.register(
                _remove_once_all_end_well, self.folder, address, control.store_key("ended-well"), control.world_size
            )
        try:
            if control.rank == 0 and (fitting or not self.folder.checkpoints.newest()):
                self.folder.mark_finished()
            elif fitting and control.rank == min(control.node.processes):
                self.folder.mark_remnant_finished()
            if fitting and not remembers and control.rank == min(control.node.processes):
                self.folder.checkpoints.remove_local()
        except OSError as error:
            say(f"the run could not be marked as finished, so the same command may resume it: {error}")


def _remove_once_all_end_well(folder: RunFolder, address: tuple[str, int] | None, key: str, world_size: int) -> None:
    """Until then, a restart must be able to skip the training that is finished."""
    if pending_failure.script_ended_well() is False or Shutdown.declared_here:
        return
    with suppress(OSError, RuntimeError):  # the store has gone with a rank that did not end well
        # Not through a `StoreLink`, since early Python 3.12 starts no thread in an exit handler.
        if address is None or connect(*address, _TIME_TO_COUNT).add(f"lightning_resilience/{key}", 1) == world_size:
            folder.checkpoints.remove_local()


def join(
    place: Place, choose_run: Callable[[], RunChoice], startup: Deadline, patches: Patches, lasting: Patches
) -> Membership:
    """Return once all ranks are here. `patches` end with the call; `lasting` when the job can't fail of it any more."""
    rank, world_size, address, scheduler = place
    launcher = launchers.detect(world_size, scheduler)
    whole_job = world_size > 1 or type(launcher) is not Launcher
    call = next(_job_calls) if whole_job else 0
    launcher.enter_call(rank, call)
    patches.on_undo(partial(launcher.leave_call, rank))
    open_store = _find_store(place, launcher)
    store = StoreLink(open_store) if open_store else None
    if store:
        lasting.on_undo(store.close)

    folder, known = None, _known_peers(launcher)
    try:
        if rank == 0:
            folder, notice = _decide(store, launcher, choose_run, startup.limit)
            if folder:
                patches.on_undo(folder.close)
            rendezvous = (
                host_rendezvous(store, world_size, notice, startup.limit, known, "start-up")
                if store
                else solo_rendezvous(notice)
            )
        else:
            assert store is not None
            rendezvous = join_rendezvous(store, rank, startup.limit, known, "start-up")
    except RanksMissing as missing:
        _fail_startup(missing, startup, launcher, call, lambda: folder or choose_run().open_folder(launcher.job))
    _obey(rendezvous, rank, launcher)
    if world_size > 1:
        _peers.update(rendezvous.processes)
    if whole_job or not _peers:
        pending_failure.every_rank_went_on()

    node = Node(launcher.scratch(rendezvous.token, call, list(rendezvous.processes.values())), rendezvous.processes)
    lasting.on_undo(partial(node.release, rank))
    lasting.on_undo(partial(os.close, arm_exit_switch(node.file("exit-switch", rank))))
    pause = enable_dumps(node.file("stack", rank), partial(node.was_examined, rank), patches)
    watch_loader_workers(node.file("stack", rank), patches)
    if open_store and address:
        torch_private.provide_store(partial(_store_for_groups, open_store, rendezvous.token), rank, world_size, patches)
    notice = rendezvous.notice
    folder = folder or RunFolder.decode(notice["folder"])
    if rank == min(rendezvous.processes):
        node.write("token", rendezvous.token.encode())
        launcher.note_run_folder(folder, rank)
        if rank and not notice["finished"]:
            folder.adopt_remnant(is_new=notice["new"])
    return Membership(
        ControlStore(rank, world_size, node, rendezvous.token, store, notice.get("leaders", [0])),
        store,
        launcher,
        folder,
        call,
        notice["fired"],
        notice["loggers"],
        notice["restarted"],
        pause,
    )


def _store_for_groups(open_store: Callable[[], Any], token: str) -> PrefixStore:
    """A prefix of its own keeps an earlier attempt's keys from breaking the rendezvous."""
    torch_private.forget_earlier_errors(store := open_store())
    return PrefixStore(token, store)


def assemble_group(place: Place, name: str, seconds: float) -> RankGroup:
    """The ranks as they are between Trainer calls. The first time, this waits for all of them."""
    global _group_outside_calls
    if _group_outside_calls is None:
        rank, world_size, *_ = place
        launcher = launchers.detect(world_size)
        open_store, known = _find_store(place, launcher), _known_peers(launcher)
        assert open_store is not None
        store = StoreLink(open_store, "between-calls")
        try:
            if rank == 0:
                rendezvous = host_rendezvous(store, world_size, {}, seconds, known, name)
            else:
                rendezvous = join_rendezvous(store, rank, seconds, known, name)
        except RanksMissing as missing:
            store.close()
            raise gave_up(name, missing.ranks, f"did not arrive within {seconds:g} s") from None
        _peers.update(rendezvous.processes)
        node = Node(launcher.scratch(rendezvous.token, -1, list(rendezvous.processes.values())), rendezvous.processes)
        _group_outside_calls = RankGroup(ControlStore(rank, world_size, node, rendezvous.token, store), watched=False)
        for last_step in (partial(node.release, rank), store.close, _group_outside_calls.linger):
            atexit.register(last_step)
    return _group_outside_calls


def _find_store(place: Place, launcher: Launcher) -> Callable[[], Any] | None:
    global _hosted_store, _open_store
    if launcher.store_address:
        return partial(connect, *launcher.store_address)
    if place.world_size == 1 or place.address is None:
        return None
    if _open_store is None:
        if torch_private.is_distributed():  # the user, or a Trainer without us, has made the process group
            _open_store = torch_private.default_store().clone
        else:
            _hosted_store = host_store(*place.address) if place.rank == 0 else None
            _open_store = partial(connect, *place.address)
    return _open_store


def _known_peers(launcher: Launcher) -> dict[int, ProcessId]:
    if not _peers and (parent := os.environ.get(_PARENT_VARIABLE)) and type(launcher) is Launcher:
        pid, started = parent.split()
        return {0: ProcessId(int(pid), float(started))}
    return _peers


def _decide(
    store: StoreLink | None, launcher: Launcher, choose_run: Callable[[], RunChoice], seconds: float
) -> tuple[RunFolder | None, dict[str, Any]]:
    """Rank 0 picks the run's folder and its checkpoint. Bad input goes into the notice, so that all ranks raise."""
    job_store = launcher.job_store(store)
    try:
        identity, open_folder = choose_run()
        pinned = _pinned_folder(job_store, identity, launcher.job, seconds) if job_store and identity else None
        if job_store and (last_words := launcher.refusal(job_store)):
            return None, {"refusal": last_words}
        folder = pinned or open_folder(launcher.job)
        notice = {
            "folder": folder.encode(),
            "fired": Counter(filter(None, (incident.default_timeout for incident in folder.incidents()))),
            "loggers": (record := folder.record())["loggers"],
            "finished": record["finished"],
            "new": not record["attempts"],
        }
    except (OSError, ValueError) as error:
        return None, {"error": ["OSError" if isinstance(error, OSError) else "ValueError", str(error)]}
    if job_store and identity:
        job_store.put(f"run-folder/{identity.pin}", folder.encode().encode())
        job_store.put(f"call-site/{identity.site}", str(os.getpid()).encode())
    return folder, notice | {"restarted": pinned is not None}


def _pinned_folder(job_store: JobStore, identity: Identity, job: int, seconds: float) -> RunFolder | None:
    """The folder that an earlier attempt gave this call. The script may have put a timestamp in its path."""
    for _ in polls(seconds):
        if found := job_store.get([f"run-folder/{identity.pin}", f"call-site/{identity.site}"]):
            path, last_caller = found
            if path:
                folder = RunFolder.decode(path)
                if not folder.acquire(job, again=True):
                    raise OSError(f"Another job has taken {folder.url or folder.path} while this one was restarting.")
                return folder
            if last_caller and int(last_caller) != os.getpid():
                say(
                    "this call's model or hyperparameters differ from before the restart, so it is another run. "
                    "If it is meant to be the same, give it ResilienceCallback(run_name=...)."
                )
        if found or job_store.lost:
            break
    return None


def _obey(rendezvous: Rendezvous, rank: int, launcher: Launcher) -> None:
    if error := rendezvous.notice.get("error"):
        raise _BAD_INPUT[error[0]](error[1])
    if last_words := rendezvous.notice.get("refusal"):
        if rank == 0:
            say(*last_words)
        launcher.leave_last_words(last_words)
        exit_now(1)


def _fail_startup(
    missing: RanksMissing, startup: Deadline, launcher: Launcher, call: int, open_folder: Callable[[], RunFolder]
) -> NoReturn:
    if missing.speaks:
        incident = missing_at_startup(missing.ranks, startup.limit, time.time(), default=bool(startup.default_timeout))
        say(incident.summary)
        folder = open_folder()
        folder.add_incident(incident)
        launcher.report(
            AttemptResult(incident, call, str(folder.path), folder.checkpoints.newest_step(), "", grace=0.0)
        )
    raise RuntimeError(f"This Trainer call needs every rank, but {missing}.") from None

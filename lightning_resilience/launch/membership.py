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
from lightning_resilience.checkpoint.identity import Identity
from lightning_resilience.checkpoint.run_folder import RunFolder
from lightning_resilience.console import say
from lightning_resilience.diagnosis.verdict import missing_at_startup
from lightning_resilience.launch import aftermath, supervisor
from lightning_resilience.launch.departure import Departure, exit_now
from lightning_resilience.launch.ending import Ending
from lightning_resilience.launch.supervisor import Pins, Supervisor
from lightning_resilience.patches import Patches
from lightning_resilience.sync.meeting import gave_up
from lightning_resilience.sync.team import Team
from lightning_resilience.watch.board import Board, polls
from lightning_resilience.watch.deadlines import Deadline
from lightning_resilience.watch.loader_workers import watch_loader_workers
from lightning_resilience.watch.node import Node
from lightning_resilience.watch.processes import ProcessId, arm_exit_switch
from lightning_resilience.watch.roll_call import RanksMissing, Roll, answer_roll, call_roll, solo_roll
from lightning_resilience.watch.stack_dumps import Pause, enable_dumps
from lightning_resilience.watch.store import StoreLink, connect, host_store

_PARENT_VARIABLE = "LIGHTNING_RESILIENCE_RANK_ZERO"
_TIME_TO_COUNT = timedelta(seconds=3)
_BAD_INPUT = {"OSError": OSError, "ValueError": ValueError}

# What lasts from one Trainer call of this process to the next.
_job_calls = itertools.count()
_hosted_store: Any = None
_open_store: Callable[[], Any] | None = None
_peers: dict[int, ProcessId] = {}
_team_outside_calls: Team | None = None


class Place(NamedTuple):
    """This process's place in the call."""

    rank: int
    world_size: int
    #: Where rank 0 is to host the store. None for a strategy without process groups.
    address: tuple[str, int] | None
    #: If Lightning takes its ranks from Slurm.
    scheduler: Supervisor | None = None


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
    board: Board
    store: StoreLink | None
    supervisor: Supervisor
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
        address, board, remembers = self.supervisor.store_address, self.board, self.supervisor.remembers
        self.supervisor.finish_call(board.rank)
        if fitting and remembers:  # not a method: a sweep's thousand handlers must not each keep a board's files open
            atexit.register(
                _remove_once_all_end_well, self.folder, address, board.store_key("ended-well"), board.world_size
            )
        try:
            if board.rank == 0 and (fitting or not self.folder.checkpoints.newest()):
                self.folder.mark_finished()
            elif fitting and board.rank == min(board.node.processes):
                self.folder.mark_remnant_finished()
            if fitting and not remembers and board.rank == min(board.node.processes):
                self.folder.checkpoints.remove_local()
        except OSError as error:
            say(f"the run could not be marked as finished, so the same command may resume it: {error}")


def _remove_once_all_end_well(folder: RunFolder, address: tuple[str, int] | None, key: str, world_size: int) -> None:
    """Until then, a restart must be able to skip the training that is finished."""
    if aftermath.script_ended_well() is False or Departure.declared_here:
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
    overseer = supervisor.detect(world_size, scheduler)
    whole_job = world_size > 1 or type(overseer) is not Supervisor
    call = next(_job_calls) if whole_job else 0
    overseer.enter_call(rank, call)
    patches.on_undo(partial(overseer.leave_call, rank))
    open_store = _find_store(place, overseer)
    store = StoreLink(open_store) if open_store else None
    if store:
        lasting.on_undo(store.close)

    folder, known = None, _known_peers(overseer)
    try:
        if rank == 0:
            folder, notice = _decide(store, overseer, choose_run, startup.limit)
            if folder:
                patches.on_undo(folder.close)
            roll = (
                call_roll(store, world_size, notice, startup.limit, known, "start-up") if store else solo_roll(notice)
            )
        else:
            assert store is not None
            roll = answer_roll(store, rank, startup.limit, known, "start-up")
    except RanksMissing as missing:
        _fail_startup(missing, startup, overseer, call, lambda: folder or choose_run().open_folder(overseer.job))
    _obey(roll, rank, overseer)
    if world_size > 1:
        _peers.update(roll.processes)
    if whole_job or not _peers:
        aftermath.every_rank_went_on()

    node = Node(overseer.scratch(roll.token, call, list(roll.processes.values())), roll.processes)
    lasting.on_undo(partial(node.release, rank))
    lasting.on_undo(partial(os.close, arm_exit_switch(node.file("exit-switch", rank))))
    pause = enable_dumps(node.file("stack", rank), partial(node.was_examined, rank), patches)
    watch_loader_workers(node.file("stack", rank), patches)
    if open_store and address:
        torch_private.provide_store(partial(_store_for_groups, open_store, roll.token), rank, world_size, patches)
    notice = roll.notice
    folder = folder or RunFolder.decode(notice["folder"])
    if rank == min(roll.processes):
        node.write("token", roll.token.encode())
        overseer.note_run_folder(folder, rank)
        if rank and not notice["finished"]:
            folder.adopt_remnant(is_new=notice["new"])
    return Membership(
        Board(rank, world_size, node, roll.token, store, notice.get("leaders", [0])),
        store,
        overseer,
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


def assemble_team(place: Place, name: str, seconds: float) -> Team:
    """The ranks as they are between Trainer calls. The first time, this waits for all of them."""
    global _team_outside_calls
    if _team_outside_calls is None:
        rank, world_size, *_ = place
        overseer = supervisor.detect(world_size)
        open_store, known = _find_store(place, overseer), _known_peers(overseer)
        assert open_store is not None
        store = StoreLink(open_store, "between-calls")
        try:
            if rank == 0:
                roll = call_roll(store, world_size, {}, seconds, known, name)
            else:
                roll = answer_roll(store, rank, seconds, known, name)
        except RanksMissing as missing:
            store.close()
            raise gave_up(name, missing.ranks, f"did not arrive within {seconds:g} s") from None
        _peers.update(roll.processes)
        node = Node(overseer.scratch(roll.token, -1, list(roll.processes.values())), roll.processes)
        _team_outside_calls = Team(Board(rank, world_size, node, roll.token, store), watched=False)
        for last_step in (partial(node.release, rank), store.close, _team_outside_calls.linger):
            atexit.register(last_step)
    return _team_outside_calls


def _find_store(place: Place, overseer: Supervisor) -> Callable[[], Any] | None:
    global _hosted_store, _open_store
    if overseer.store_address:
        return partial(connect, *overseer.store_address)
    if place.world_size == 1 or place.address is None:
        return None
    if _open_store is None:
        if torch_private.is_distributed():  # the user, or a Trainer without us, has made the process group
            _open_store = torch_private.default_store().clone
        else:
            _hosted_store = host_store(*place.address) if place.rank == 0 else None
            _open_store = partial(connect, *place.address)
    return _open_store


def _known_peers(overseer: Supervisor) -> dict[int, ProcessId]:
    if not _peers and (parent := os.environ.get(_PARENT_VARIABLE)) and type(overseer) is Supervisor:
        pid, started = parent.split()
        return {0: ProcessId(int(pid), float(started))}
    return _peers


def _decide(
    store: StoreLink | None, overseer: Supervisor, choose_run: Callable[[], RunChoice], seconds: float
) -> tuple[RunFolder | None, dict[str, Any]]:
    """Rank 0 picks the run's folder and its checkpoint. Bad input goes into the notice, so that all ranks raise."""
    pins = overseer.pins(store)
    try:
        identity, open_folder = choose_run()
        pinned = _pinned_folder(pins, identity, overseer.job, seconds) if pins and identity else None
        if pins and (last_words := overseer.refusal(pins)):
            return None, {"refusal": last_words}
        folder = pinned or open_folder(overseer.job)
        notice = {
            "folder": folder.encode(),
            "fired": Counter(filter(None, (incident.default_timeout for incident in folder.incidents()))),
            "loggers": (record := folder.record())["loggers"],
            "finished": record["finished"],
            "new": not record["attempts"],
        }
    except (OSError, ValueError) as error:
        return None, {"error": ["OSError" if isinstance(error, OSError) else "ValueError", str(error)]}
    if pins and identity:
        pins.put(f"run-folder/{identity.pin}", folder.encode().encode())
        pins.put(f"call-site/{identity.site}", str(os.getpid()).encode())
    return folder, notice | {"restarted": pinned is not None}


def _pinned_folder(pins: Pins, identity: Identity, job: int, seconds: float) -> RunFolder | None:
    """The folder that an earlier attempt gave this call. The script may have put a timestamp in its path."""
    for _ in polls(seconds):
        if found := pins.get([f"run-folder/{identity.pin}", f"call-site/{identity.site}"]):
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
        if found or pins.lost:
            break
    return None


def _obey(roll: Roll, rank: int, overseer: Supervisor) -> None:
    if error := roll.notice.get("error"):
        raise _BAD_INPUT[error[0]](error[1])
    if last_words := roll.notice.get("refusal"):
        if rank == 0:
            say(*last_words)
        overseer.leave_last_words(last_words)
        exit_now(1)


def _fail_startup(
    missing: RanksMissing, startup: Deadline, overseer: Supervisor, call: int, open_folder: Callable[[], RunFolder]
) -> NoReturn:
    if missing.speaks:
        incident = missing_at_startup(missing.ranks, startup.limit, time.time(), default=bool(startup.default_timeout))
        say(incident.summary)
        folder = open_folder()
        folder.add_incident(incident)
        overseer.report(Ending(incident, call, str(folder.path), folder.checkpoints.newest_step(), "", grace=0.0))
    raise RuntimeError(f"This Trainer call needs every rank, but {missing}.") from None

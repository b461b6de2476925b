"""Finds a Trainer's place in the job and its run, and prepares torch's process groups for being watched."""

from functools import partial
from typing import Any

from lightning_resilience._compat import differences, torch_private
from lightning_resilience._util.patches import Patches
from lightning_resilience._util.this_process import PROCESS
from lightning_resilience.launch import invocation
from lightning_resilience.launch.launcher import Cluster, Place
from lightning_resilience.launch.membership import Membership, RunChoice, detect_launcher, join
from lightning_resilience.runs.call_site import find_call_site
from lightning_resilience.runs.identity import identify
from lightning_resilience.runs.run_folder import RunFolder
from lightning_resilience.sync import head_start
from lightning_resilience.trainer import internals
from lightning_resilience.trainer.namespace import Trainer
from lightning_resilience.trainer.settings import Settings
from lightning_resilience.watch import nccl
from lightning_resilience.watch.deadlines import Deadlines
from lightning_resilience.watch.device_queue import DeviceQueue


def join_call(
    trainer: Trainer, settings: Settings, queue: DeviceQueue, patches: Patches, lasting: Patches
) -> tuple[Membership, Deadlines]:
    strategy: Any = trainer.strategy
    place, usual = Place(0, 1, None), internals.group_timeout(trainer)
    if has_groups := internals.uses_process_groups(trainer):
        strategy.set_world_ranks()  # a spawned rank does not know its own yet
        address = strategy.cluster_environment.main_address, strategy.cluster_environment.main_port
        place = Place(trainer.global_rank, trainer.world_size, address)
    environment, restarts = internals.cluster_environment(trainer), getattr(strategy, "_max_restarts", 3)
    launcher = detect_launcher(Cluster(place.world_size, environment, trainer.num_devices, trainer.num_nodes, restarts))
    given = partial(Deadlines, settings.timeouts, group_timeout=usual.total_seconds())
    startup = given(fired={}, restartable=False).of("startup")
    member = join(place, launcher, partial(_choose_run, trainer, settings), startup, patches, lasting)
    PROCESS.last_run_folder = member.folder
    head_start.forget(place.world_size)
    deadlines = given(fired=member.notice.fired, restartable=launcher.restarts)
    if has_groups:
        differences.enable_flight_recorder(patches)
        torch_private.install_backstop(deadlines.backstop, usual, patches)
        if queue.runs_behind:
            nccl.leave_errors_to_us(patches, speaks=place.rank == 0 and not torch_private.is_distributed())
    if member.notice.restarted or member.notice.loggers:
        internals.allow_config_to_be_saved_again(trainer)
    return member, deadlines


def _choose_run(trainer: Trainer, settings: Settings) -> RunChoice:
    root, earlier, is_fit = settings.root(trainer), PROCESS.last_run_folder, trainer.state.fn == "fit"
    if not is_fit and earlier is not None and earlier.path.parent == root.path:  # a test belongs to the fit before it
        return RunChoice(None, lambda _: RunFolder(earlier.path, earlier.url))
    model, datamodule = trainer.lightning_module, getattr(trainer, "datamodule", None)
    kind, facts = "fit" if is_fit else "evaluation", [model.hparams, datamodule and datamodule.hparams]
    start = internals.requested_checkpoint(trainer)
    identity = identify(invocation.command(), kind, find_call_site(), model, facts, settings.run_name, start)
    return RunChoice(identity, partial(RunFolder.open, root, identity.name, resume=settings.resume))

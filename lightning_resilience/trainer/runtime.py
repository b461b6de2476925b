"""One Trainer call under our watch: wires watching, saving and resuming together."""

import importlib
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from lightning_resilience._compat import differences, torch_private
from lightning_resilience._util.console import say
from lightning_resilience._util.patches import Patches
from lightning_resilience.checkpoint.agreement import Handout
from lightning_resilience.checkpoint.emergency import EmergencyCheckpointer
from lightning_resilience.checkpoint.periodic import PeriodicCheckpointer
from lightning_resilience.checkpoint.plan import Saver
from lightning_resilience.checkpoint.replica_saver import ReplicaSaver
from lightning_resilience.checkpoint.schedule import Schedule, estimated_cost
from lightning_resilience.launch import invocation
from lightning_resilience.launch.membership import Place, RunChoice, join
from lightning_resilience.launch.slurm import Slurm, SlurmSettings, check_tasks
from lightning_resilience.plugins.settings import Settings
from lightning_resilience.recovery.handler import FailureHandler
from lightning_resilience.runs.call_site import find_call_site
from lightning_resilience.runs.identity import identify
from lightning_resilience.runs.run_folder import RunFolder
from lightning_resilience.runs.status import StatusReporter
from lightning_resilience.state.gate import UpdateGate
from lightning_resilience.state.slots import Slots
from lightning_resilience.sync import head_start, rank_group
from lightning_resilience.sync.buffer_transfer import from_all_ranks
from lightning_resilience.sync.key_order import KeyOrder
from lightning_resilience.sync.rank_group import RankGroup
from lightning_resilience.trainer import internals
from lightning_resilience.trainer.backward_check import BackwardCheck
from lightning_resilience.trainer.call_sites import CallSites
from lightning_resilience.trainer.even_epochs import EvenEpochs
from lightning_resilience.trainer.even_evaluations import even_evaluations
from lightning_resilience.trainer.goodput_tracker import GoodputTracker
from lightning_resilience.trainer.joined_epochs import JoinedEpochs
from lightning_resilience.trainer.logger_resume import LoggerResume, allow_config_to_be_saved_again
from lightning_resilience.trainer.phase_tracker import PhaseTracker
from lightning_resilience.trainer.recorder import Recorder
from lightning_resilience.trainer.resume import Resume
from lightning_resilience.trainer.stragglers import Stragglers
from lightning_resilience.trainer.trainer_state import TrainerState
from lightning_resilience.trainer.ways_to_save import is_sharded, why_state_cannot_be_saved
from lightning_resilience.watch import device_queue, nccl
from lightning_resilience.watch.collective_log import CollectiveLog
from lightning_resilience.watch.deadlines import Deadlines
from lightning_resilience.watch.phases import Phases

_last_run_folder: RunFolder | None = None


def _sharded_checkpoints() -> Any:
    """Importing FSDP and DTensor would slow every start."""
    return importlib.import_module(f"{__package__}.sharded_checkpoints")


class Runtime:
    def __init__(self, trainer: Trainer, settings: Settings, on_incident: Callable[[dict[str, Any]], None]) -> None:
        self._on_incident = on_incident
        self._trainer, self._settings = trainer, settings
        self._fitting = trainer.state.fn == "fit"
        self._initial_seed = torch.initial_seed()
        self.recorder: Recorder | None = None
        self.is_open = self._is_in_step = False
        self._resume: Resume | None = None
        self._optimizer_settings: list[dict[str, str]] = []
        self._patches, self._lasting = Patches(), Patches()
        try:
            self._open()
        except BaseException:
            self._patches.undo()
            self._lasting.undo()
            raise
        self.is_open = True

    def _open(self) -> None:
        global _last_run_folder
        trainer, patches = self._trainer, self._patches
        self._queue = device_queue.queue_of(trainer.strategy.root_device, patches)
        usual = internals.group_timeout(trainer)
        deadlines_given = partial(Deadlines, self._settings.timeouts, group_timeout=usual.total_seconds())
        startup = deadlines_given(fired={}, restartable=False).of("startup")
        member = self._membership = join(self._place(), self._choose_run, startup, patches, self._lasting)
        _last_run_folder = member.folder
        control = member.control
        deadlines = deadlines_given(fired=member.fired, restartable=member.launcher.restarts)
        self._phases = phases = Phases(control.node.pages[control.rank], deadlines)
        phases.activate()
        patches.on_undo(phases.finish)
        self._group = rank_group.in_call = RankGroup(control, watched=True)
        patches.on_undo(partial(setattr, rank_group, "in_call", None))
        head_start.forget()
        if internals.uses_process_groups(trainer):
            differences.enable_flight_recorder(patches)
            torch_private.install_backstop(deadlines.backstop, usual, patches)
            if self._queue.runs_behind:
                nccl.leave_errors_to_us(patches, speaks=control.rank == 0 and not torch_private.is_distributed())

        self._gate, self._slots = UpdateGate(self._queue), Slots(control.node, control.rank)
        patches.on_undo(self._slots.close)
        time_to_save = deadlines.of("checkpoint").limit
        self._emergency = EmergencyCheckpointer(control, self._gate, member.folder.checkpoints, time_to_save)
        collective_log = CollectiveLog(control.node.file("collectives", control.rank), self._queue)
        patches.on_undo(collective_log.close)
        handler = FailureHandler(
            member, phases, self._gate, self._emergency, collective_log, self._queue, self._lasting
        )
        self._handler = handler
        self.phase_tracker = PhaseTracker(trainer, phases, patches)
        if self._fitting and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            patches.before(*internals.run_stage(trainer), self._start_recording)
            handler.saves = why_state_cannot_be_saved(trainer, is_set_up=False) is None
            if handler.saves:
                self._goodput = GoodputTracker(trainer, member.folder, restarted=member.restarted)
                patches.around(*internals.prepare_data(trainer), self._find_checkpoint)
                patches.after(trainer.strategy, "setup_optimizers", self._note_optimizer_settings)
        if member.restarted or member.loggers:
            allow_config_to_be_saved_again(trainer)
        if control.world_size > 1:
            self._keep_ranks_in_step(collective_log)
        patches.after(*internals.end_of_call(trainer), self._finish)

        handler.report_status = StatusReporter(control, phases, member.folder).stop
        patches.on_undo(handler.report_status)
        handler.on_incident = self._on_incident
        handler.watchdog.start()
        patches.on_undo(handler.watchdog.stop)
        handler.signals.install(handler.watchdog.wakeup_descriptor, patches)
        internals.take_over_signals(trainer, handler.signals.adopt, handler.signals.reassert, patches)
        internals.pause_child_observer(self._lasting)
        torch_private.report_dead_workers_once(self._lasting)
        for step in internals.steps_of_a_spawned_call(trainer):
            patches.around(*step, self._failing_on_error)

    def _failing_on_error(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Lightning calls `on_exception` only in the process that spawned the ranks."""
        is_outermost, self._is_in_step = not self._is_in_step, True
        try:
            return original(*args, **kwargs)
        except BaseException as exception:
            if is_outermost and self.is_open:
                self.fail(exception)
            raise
        finally:
            self._is_in_step = not is_outermost

    def _keep_ranks_in_step(self, collective_log: CollectiveLog) -> None:
        trainer, patches, control = self._trainer, self._patches, self._membership.control
        key_order = KeyOrder(control)
        CallSites(trainer, collective_log, key_order, patches)
        patches.before(*internals.teardown(trainer), key_order.finish)
        is_ddp = isinstance(trainer.strategy, DDPStrategy) and type(trainer.strategy).__name__ != "DeepSpeedStrategy"
        if not (is_ddp or is_sharded(trainer)):
            return
        even_evaluations(trainer, patches)
        if self._fitting:
            BackwardCheck(trainer, control, collective_log, patches)
            stragglers = Stragglers(trainer, control, self._queue, patches)
            policy: Any = getattr(trainer.strategy, "_uneven_batches", "stop")
            if policy == "join":
                JoinedEpochs(trainer, collective_log, stragglers.skip_window, patches)
            else:
                EvenEpochs(trainer, policy, patches)

    def _find_checkpoint(self, prepare_data: Callable[[], None]) -> None:
        """Under watch, since checking or downloading a large one takes a while."""
        trainer, member, settings = self._trainer, self._membership, self._settings
        files, deadline = member.folder.checkpoints, self._phases.deadlines.of("setup")
        with self._phases.nested("setup", deadline):
            handout = Handout(member.control, files, 2 * deadline.limit)
            found = handout.agree(restarted=member.restarted, trust_other_hosts=member.restarted or settings.resume)
        if found:
            allow_config_to_be_saved_again(trainer)
            options = {"restarted": member.restarted, "replay": settings.replay_batches}
            path, shown = files.path_of(found), files.shown(found)
            self._resume = Resume(trainer, path, self._phases, self._patches, shown=shown, **options)
            if is_sharded(trainer):
                self._patches.around(
                    trainer.strategy, "load_checkpoint", partial(_sharded_checkpoints().load, trainer, path)
                )
        prepare_data()
        self._logger_resume = LoggerResume(trainer, member.folder, self._patches)
        self._logger_resume.open(member.loggers, restarted=member.restarted, resumes=found is not None)
        if found:
            self._logger_resume.mute_until(internals.run_stage(trainer))

    def _note_optimizer_settings(self) -> None:
        groups = [(optimizer, group) for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        self._optimizer_settings = [
            {"its class": type(optimizer).__name__}
            | {name: repr(value) for name, value in group.items() if name not in ("params", "param_names")}
            for optimizer, group in groups
        ]

    def _place(self) -> Place:
        trainer = self._trainer
        if not internals.uses_process_groups(trainer):
            return Place(0, 1, None, self._scheduler())
        strategy: Any = trainer.strategy
        strategy.set_world_ranks()  # a spawned rank does not know its own yet
        cluster = strategy.cluster_environment
        return Place(
            trainer.global_rank, trainer.world_size, (cluster.main_address, cluster.main_port), self._scheduler()
        )

    def _scheduler(self) -> Slurm | None:
        trainer, cluster = self._trainer, internals.cluster_environment(self._trainer)
        if not isinstance(cluster, SLURMEnvironment) or "SLURM_NTASKS" not in os.environ:
            return None
        check_tasks(trainer.num_devices, trainer.num_nodes, os.environ)
        if trainer.world_size != int(os.environ["SLURM_NTASKS"]):  # each task has a Trainer of its own
            return None
        requeue_signal = cluster.requeue_signal if cluster.auto_requeue else None
        return Slurm(SlurmSettings(requeue_signal, getattr(trainer.strategy, "_max_restarts", 3)))

    def _choose_run(self) -> RunChoice:
        trainer, settings = self._trainer, self._settings
        root, earlier = settings.root(trainer), _last_run_folder
        if not self._fitting and earlier is not None and earlier.path.parent == root.path:
            return RunChoice(
                None, lambda _: RunFolder(earlier.path, earlier.url)
            )  # a test belongs to the fit before it
        model, datamodule = trainer.lightning_module, getattr(trainer, "datamodule", None)
        facts = [model.hparams, datamodule and datamodule.hparams]
        kind = "fit" if self._fitting else "evaluation"
        identity = identify(
            invocation.command(),
            kind,
            find_call_site(),
            model,
            facts,
            settings.run_name,
            internals.requested_checkpoint(),
        )
        return RunChoice(identity, partial(RunFolder.open, root, identity.name, resume=settings.resume))

    def _start_recording(self) -> None:
        """Not earlier: a learning rate finder trains and then takes it all back, and the optimizers must exist."""
        trainer, patches = self._trainer, self._patches
        if self._resume:
            self._resume.finish_loading()
        if reason := why_state_cannot_be_saved(trainer, is_set_up=True):
            self._handler.saves = False
            if trainer.is_global_zero:
                say(f"watching only: {reason}, so a failure is named but nothing is saved or resumed.")
            return
        shards = _sharded_checkpoints().sharded_state_of(trainer) if is_sharded(trainer) else None
        state = TrainerState(trainer, self._initial_seed, self._logger_resume, self._goodput, self._queue, shards)
        state.optimizer_settings = self._optimizer_settings
        self.recorder = recorder = Recorder(state, self._phases, self._gate, self._slots, patches)
        self._emergency.saver, self._phases.before_risk = self._make_saver(recorder), recorder.before_risk
        if self._resume:
            patches.around(trainer.fit_loop, "run", partial(self._resume.run, recorder))
        else:
            patches.before(trainer.fit_loop, "run", partial(self._goodput.begin_training, 0.0))
        patches.before(trainer.fit_loop, "advance", self._begin_periodic)
        patches.after(trainer.fit_loop, "on_advance_end", self._goodput.log)
        patches.around(trainer.fit_loop, "on_run_end", self._end_training)

    def _make_saver(self, recorder: Recorder) -> Saver:
        trainer, state, control = self._trainer, recorder.state, self._membership.control
        common = control, self._gate, self._slots, self._membership.folder.checkpoints, self._queue
        if state.shards or self._slots.sharded:
            self._emergency.time_to_offer += 10 * estimated_cost(3 * state.size())
        if state.shards is None:
            return ReplicaSaver(*common, state.assemble, recorder.capture_shard)
        from lightning_resilience.checkpoint.sharded_saver import ShardedSaver

        own = [state.shards.role() * (rank == control.rank) for rank in range(control.world_size)]
        roles = from_all_ranks(own, state.device, torch.distributed.ReduceOp.SUM)
        alias = "state_dict" if isinstance(trainer.strategy, ModelParallelStrategy) else None  # where it looks
        describe = partial(_sharded_checkpoints().describe, state, state.shards)
        saver = ShardedSaver(*common, describe, roles, alias, self._phases.deadlines.of("checkpoint").limit)
        recorder.take_shard_copy = saver.keep
        return saver

    def _begin_periodic(self) -> None:
        recorder, settings, attempts = self.recorder, self._settings, self._goodput.attempts
        if recorder is None or recorder.periodic:
            return
        now = time.monotonic()
        schedule = Schedule(
            now,
            estimated_cost(3 * recorder.state.size()),  # the optimizer has no state yet
            given_interval=settings.interval,
            end=now + settings.seconds_left,
            failures=max(len(attempts) - 1, 0),
            seconds_run=attempts[-1].wall if attempts else 0.0,
            takes_shard_copies=recorder.take_shard_copy is not None or self._slots.sharded,
        )
        assert self._emergency.saver is not None
        parts = self._handler.watchdog, self._gate, self._emergency.saver, self._membership.folder
        recorder.periodic = PeriodicCheckpointer(*parts, recorder, schedule, settings.every_n_train_steps)

    def _end_training(self, original: Callable[[], None]) -> None:
        """A restart runs the whole script again, and must not train again what is finished."""
        assert self.recorder is not None
        member = self._membership
        if periodic := self.recorder.periodic:
            with self.recorder.saving():  # or it might put a checkpoint into a folder that has been cleared
                periodic.finish(with_upload=False)
        self.recorder.periodic = None
        self._goodput.end_training()
        if member.launcher.restarts and member.launcher.remembers:
            with self._phases.nested("checkpoint", self._phases.deadlines.of("checkpoint")):
                self.recorder.take("finished")
                outcome = self._emergency.save(
                    "finished", range(member.control.world_size), patience=self._phases.deadlines.of("epoch_end").limit
                )
                self._gate.leave()
            if outcome.problem and self._trainer.is_global_zero:
                say(f"the finished training could not be saved ({outcome.problem}), so a restart would repeat it.")
        original()

    def _finish(self) -> None:
        member = self._membership
        self._group.linger()
        self._handler.on_finish()
        if not self._handler.watchdog.alarmed:
            member.retire_folder(fitting=self._fitting)
        self._close(None)

    def fail(self, exception: BaseException) -> None:
        self._handler.on_exception(exception)
        self._close(exception)

    def _close(self, exception: BaseException | None) -> None:
        self.is_open = False
        self.recorder = None
        self._gate.keep(None)
        self._patches.undo()
        self._handler.watchdog.publish()  # or the other hosts would take this rank's leaving for a hang
        self._handler.conclude(exception)

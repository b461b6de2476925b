"""Maps the points in Lightning's loops to phases."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_resilience._util.patches import Patches
from lightning_resilience.trainer import internals
from lightning_resilience.watch.phases import Phases


class PhaseTracker:
    """Callback hooks alone would not do: loading data, and other callbacks' hooks, fall between them."""

    def __init__(self, trainer: Trainer, phases: Phases, patches: Patches) -> None:
        self._trainer, self._phases = trainer, phases
        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop

        def enter_at(target: object, method: str, name: str) -> None:
            patches.before(target, method, partial(self._enter, name))

        patches.around(*internals.prepare_data(trainer), partial(self._nested, "rank_zero", "rank_zero"))
        enter_at(*internals.prepare_data(trainer), "setup")
        patches.around(trainer, "save_checkpoint", partial(self._nested, "checkpoint", "checkpoint"))
        patches.around(fit_loop, "setup_data", partial(self._nested, "loader_start", "first_step"))
        enter_at(fit_loop, "on_run_start", "epoch_start")
        enter_at(fit_loop, "on_advance_start", "epoch_start")
        enter_at(epoch_loop, "run", "loader_start")
        patches.before(epoch_loop, "advance", self._before_train_fetch)
        enter_at(fit_loop, "on_advance_end", "epoch_end")
        enter_at(fit_loop, "on_run_end", "teardown")
        enter_at(*internals.teardown(trainer), "teardown")
        for loop in (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            enter_at(loop, "run", "loader_start")
            patches.around(loop, "on_run_start", partial(self._start_evaluation, loop))
            enter_at(loop, "on_run_end", "epoch_end")
            if loop is not trainer.predict_loop:
                enter_at(*internals.reduce_loader_metrics(loop), "epoch_end")

    def on_train_batch_start(self) -> None:
        if self._phases.name == "loader_start":
            self._enter_step("train_step")

    def on_train_batch_end(self) -> None:
        self._phases.note_step(self._trainer.global_step)

    def on_evaluation_batch_start(self) -> None:
        self._enter_step("eval_step")

    def _before_train_fetch(self) -> None:
        if self._phases.name != "loader_start":
            self._enter_step("train_step")

    def _start_evaluation(self, loop: Any, original: Callable[[], None]) -> None:
        self._enter("epoch_start")
        original()
        self._enter("loader_start")
        if seam := internals.next_loader(loop):  # never undone: the iterator lasts for one evaluation
            Patches().before(*seam, partial(self._enter, "loader_start"))

    def _enter(self, name: str) -> None:
        self._phases.step = self._trainer.global_step
        self._phases.enter(name)

    def _enter_step(self, kind: str) -> None:
        self._phases.step = self._trainer.global_step
        self._phases.enter_step(kind)

    def _nested(self, name: str, timeout: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._phases.nested(name, self._phases.deadlines.of(timeout)):
            return original(*args, **kwargs)

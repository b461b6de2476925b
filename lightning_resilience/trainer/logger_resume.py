"""Has a resumed run's loggers go on where the snapshot was taken, with no row lost or written twice."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_resilience._util.patches import Patches
from lightning_resilience.runs.run_folder import RunFolder
from lightning_resilience.trainer import internals


def allow_config_to_be_saved_again(trainer: Trainer) -> None:
    """`LightningCLI` refuses a folder that has a config file, which a run that goes on has put there itself."""
    if cli := sys.modules.get(Trainer.__module__.replace("trainer.trainer", "cli")):
        for callback in internals.callbacks(trainer):
            if isinstance(callback, cli.SaveConfigCallback):
                callback.overwrite = True


class LoggerResume:
    """Every rank notes the Trainer's rows, since rank 0 may die in a step that the others finish and save."""

    def __init__(self, trainer: Trainer, folder: RunFolder, patches: Patches) -> None:
        self._trainer, self._folder, self._patches = trainer, folder, patches
        self._loggers = [
            found for found in trainer.loggers if internals.can_continue(found, speaks=trainer.is_global_zero)
        ]
        self._began = time.time()
        self._rows = [0] * len(self._loggers)
        self._continued: set[int] = set()
        self._count = 0
        self._latest: list[tuple[dict[str, float], int | None]] = []
        self._muted = self._from_trainer = self._unsaved = False
        for index, logger in enumerate(self._loggers):
            patches.around(logger, "log_metrics", partial(self._on_row, index))
        patches.around(*internals.trainers_logging(trainer), self._on_trainers_row)

    def open(self, recorded: list[dict[str, Any]], *, restarted: bool, resumes: bool) -> None:
        """Just before Lightning opens the loggers itself. `recorded` is what the run's record says of them."""
        entries, unmatched = [], recorded[:]
        for index, logger in enumerate(self._loggers):
            known = next((entry for entry in unmatched if entry["kind"] == type(logger).__name__), {})
            if known:
                unmatched.remove(known)
                self._rows[index] = known["rows"]
                if known["id"] is not None and not internals.is_anothers(known):
                    self._continue(logger, known, restarted)
            if self._trainer.is_global_zero:
                entries.append(self._open_logger(index, known, resumes))
        if self._trainer.is_global_zero and entries != recorded:
            with suppress(OSError):
                self._folder.update(upload=True, loggers=entries)

    def _continue(self, logger: Any, known: dict[str, Any], restarted: bool) -> None:
        """A `ModelCheckpoint` whose folder the script took from `logger.log_dir` moves back along with it."""
        before = internals.folder_of(logger)
        internals.continue_run(logger, known, restarted=restarted)
        for callback in self._trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and before and Path(callback.dirpath or "").is_relative_to(before):
                callback.dirpath = str(
                    Path(internals.folder_of(logger), Path(callback.dirpath or "").relative_to(before))
                )

    def _open_logger(self, index: int, known: dict[str, Any], resumes: bool) -> dict[str, Any]:
        logger = self._loggers[index]
        identity = internals.identity_of(logger) or {"id": None}
        continued = identity.items() <= known.items() and not internals.is_anothers(known)
        internals.open_files(logger, self._folder.path / f".rows-{index}.csv", self._patches, continued=continued)
        if not continued:
            self._rows[index] = internals.rows_written(logger)
            entry = {"kind": type(logger).__name__, **identity, "rows": self._rows[index], "time": time.time()}
            return entry | {"mark": internals.mark_folder(logger)}
        self._continued.add(index)
        if resumes:
            internals.skip_placeholder_metric(logger, self._patches)
        elif not self._folder.record()["finished"] and self._folder.record()["attempts"]:  # a finder's call has neither
            internals.take_back(logger, known["rows"], known["time"], self._began)
        return known

    def _on_trainers_row(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._from_trainer = True
        try:
            original(*args, **kwargs)
        finally:
            self._from_trainer = False

    def _on_row(
        self, index: int, original: Callable[..., None], /, metrics: Mapping[str, float], *args: Any, **kwargs: Any
    ) -> None:
        if self._muted:
            return
        original(metrics, *args, **kwargs)
        self._rows[index] += 1
        self._unsaved = self._unsaved or not self._from_trainer  # the Trainer saves its own at once
        if self._from_trainer and index == 0:
            self._count += 1
            self._latest = [
                *self._latest[-1:],
                ({name: value for name, value in metrics.items() if type(value) in (int, float)}, kwargs.get("step")),
            ]

    def capture(self) -> dict[str, Any]:
        if self._unsaved:
            self._unsaved = False
            for logger in self._loggers:
                logger.save()
        return {"rows": self._rows[:], "time": time.time(), "count": self._count, "latest": self._latest}

    @contextmanager
    def muted(self) -> Iterator[None]:
        """For hooks that run a second time."""
        self._muted, direct = True, Patches()
        for logger in self._loggers:
            internals.mute_writer(logger, direct)
        try:
            yield
        finally:
            self._muted = False
            direct.undo()

    def mute_until(self, seam: tuple[object, str]) -> None:
        """`setup` and `on_fit_start` run a second time too."""
        muting = ExitStack()
        muting.enter_context(self.muted())
        self._patches.before(*seam, muting.close)
        self._patches.on_undo(muting.close)

    def restore(self, own: Mapping[str, Any], savers: Mapping[str, Any]) -> None:
        """`own` lags behind the state of the rank that saved if this one died before the end of the step."""
        if len(own["rows"]) != len(self._loggers):
            return
        self._rows, self._count = list(own["rows"]), own["count"]
        if self._trainer.is_global_zero:
            for index, logger in enumerate(self._loggers):
                if index in self._continued:
                    internals.take_back(logger, self._rows[index], own["time"], self._began)
                self._rows[index] = internals.rows_written(logger)
        missed = savers["count"] - own["count"]
        for metrics, step in savers["latest"][-missed:] if missed > 0 else ():
            for logger in self._loggers:
                logger.log_metrics(metrics, step=step)
        self._count = savers["count"]

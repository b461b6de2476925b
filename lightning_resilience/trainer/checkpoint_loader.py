"""Has Lightning load the run's checkpoint, which is later than any `ckpt_path` of the same run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lightning_resilience._util.patches import Patches
from lightning_resilience._util.serialization import StateDict
from lightning_resilience.checkpoint.saved_state import SavedState
from lightning_resilience.trainer import internals
from lightning_resilience.trainer.events import LoopListener, MethodCall, Order
from lightning_resilience.trainer.namespace import Trainer, lightning_classes
from lightning_resilience.trainer.ways_to_save import is_sharded


class CheckpointLoader(LoopListener):
    """`saved` is there after `finish`. `shown` is the path or URL that the user knows the checkpoint by."""

    order = Order.RESUME

    def __init__(self, trainer: Trainer, path: Path, shown: str, patches: Patches) -> None:
        self._trainer, self.path, self.shown = trainer, path, shown
        # A finder trains at the start of `fit` and then restores a checkpoint of its own, so ours must come after it.
        kinds = {kind for callback in internals.callbacks(trainer) for kind in lightning_classes(callback)}
        self._loads_late = bool(kinds & {"BatchSizeFinder", "LearningRateFinder"})
        if is_sharded(trainer):
            from lightning_resilience.trainer.sharded_checkpoints import load

            patches.around(trainer.strategy, "load_checkpoint", partial(load, trainer, path))

    @contextmanager
    def load_checkpoint(self, call: MethodCall) -> Iterator[None]:
        if self._loads_late:
            yield
            return
        call.args, call.kwargs = [str(self.path)], internals.trusting(self._trainer)
        with self._loading():
            yield
        self._read(internals.loaded_checkpoint(self._trainer))

    def finish(self) -> None:
        if self._loads_late:
            with self._loading():
                checkpoint = internals.restore_everything(self._trainer, str(self.path))
            self._read(checkpoint)
        if self._trainer.global_step != self._step:
            raise RuntimeError(
                f"{self.path} is of step {self._step}, but a hook has since put the Trainer at step "
                f"{self._trainer.global_step}. Start afresh with ResilienceCallback(resume=False)."
            )

    def _read(self, checkpoint: StateDict) -> None:
        self.saved, self._step = SavedState.read(checkpoint, self.path), checkpoint["global_step"]

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RuntimeError(
                f"The run's checkpoint {self.path} can't be loaded: {error}\nDelete that file to go back to the one "
                "before it, or start afresh with ResilienceCallback(resume=False)."
            ) from error

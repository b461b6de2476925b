"""Has Lightning load the run's checkpoint, which is later than any `ckpt_path` of the same run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lightning_resilience._util import serialization
from lightning_resilience._util.console import trace
from lightning_resilience._util.patches import Patches
from lightning_resilience._util.serialization import StateDict
from lightning_resilience.checkpoint.saved_state import KEY, SavedState
from lightning_resilience.state.model_state import make_room_for_buffers
from lightning_resilience.trainer import internals
from lightning_resilience.trainer.events import LoopListener, MethodCall, Order
from lightning_resilience.trainer.namespace import Trainer, lightning_classes
from lightning_resilience.trainer.optimizers import lay_out, layout_of, mark_of_state
from lightning_resilience.trainer.trainer_state import TrainerState
from lightning_resilience.trainer.ways_to_save import is_sharded


class CheckpointLoader(LoopListener):
    """`saved` is there after `finish`. `shown` is the path or URL that the user knows the checkpoint by."""

    order = Order.RESUME

    def __init__(self, trainer: Trainer, path: Path, shown: str, patches: Patches) -> None:
        self._trainer, self.path, self.shown = trainer, path, shown
        # A finder trains at the start of `fit` and then restores a checkpoint of its own, so ours must come after it.
        kinds = {kind for callback in internals.callbacks(trainer) for kind in lightning_classes(callback)}
        self._loads_late = bool(kinds & {"BatchSizeFinder", "LearningRateFinder"})
        self._weights: dict[str, int] | None = None
        self._has_optimizers = True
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
        if not is_sharded(self._trainer):  # those are loaded after `on_fit_start`
            self._weights = serialization.fingerprints(self._trainer.lightning_module.named_parameters())

    def load_weights(self, call: MethodCall) -> None:
        if KEY in (checkpoint := call.args[0]) and not is_sharded(self._trainer):
            weights = checkpoint[KEY].get("loop", {}).get("modes", {}).get("weights", ())
            make_room_for_buffers(self._trainer.lightning_module, checkpoint["state_dict"], set(weights))

    @contextmanager
    def load_optimizers(self, call: MethodCall) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError):
            if not self._has_optimizers:
                raise
            self._has_optimizers = False  # they may fit once the epoch's hooks have run

    @contextmanager
    def having_last_word(self, state: TrainerState) -> Iterator[None]:
        """Around hooks that run again. They set things that no checkpoint holds; the rest is undone."""
        trainer, hooks, layout = self._trainer, state.capture_hooks(), self.saved.loop.get("optimizers")
        weights = serialization.fingerprints(state.local_weights()) if self._weights is None else self._weights
        optimizers = mark_of_state(trainer)
        yield
        lacks_weights = serialization.fingerprints(state.local_weights()) != weights
        is_laid_out = layout is None or layout_of(trainer)[0] == layout[0]
        lacks_optimizers = not (self._has_optimizers and is_laid_out and mark_of_state(trainer) == optimizers)
        if lacks_weights or lacks_optimizers:
            trace("loading again: weights %s, optimizers %s", lacks_weights, lacks_optimizers)
            self._has_optimizers = False
            with self._loading(), internals.reopened(trainer, str(self.path)) as connector:
                if lacks_weights:
                    connector.restore_model()
                    connector.restore_callbacks()  # `WeightAveraging` puts the weights that are trained back
                if lacks_optimizers:
                    if layout and not is_laid_out and not is_sharded(trainer):
                        lay_out(trainer, layout, internals.loaded_checkpoint(trainer)["optimizer_states"])
                    connector.restore_optimizers_and_schedulers()
                    hooks = hooks._replace(lr_schedulers=[], param_groups=[])
        state.restore_hooks(hooks)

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

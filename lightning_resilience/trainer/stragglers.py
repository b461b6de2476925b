"""Times a few steps now and then, and warns once about a rank that holds the others up."""

import json
import socket
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_resilience._compat import torch_private
from lightning_resilience._util.console import say
from lightning_resilience._util.patches import Patches
from lightning_resilience.comm.control_store import ControlStore
from lightning_resilience.diagnosis.stacks import WRAPPER, mark
from lightning_resilience.diagnosis.straggler import Pace, describe_straggler
from lightning_resilience.trainer import internals
from lightning_resilience.watch.device_queue import DeviceQueue
from lightning_resilience.watch.pace import Activity, PaceTimer

# In each period of batches, these are timed. Rank 0 compares them a little later, when all have been sent.
_PERIOD, _TIMED, _COMPARED_AT = 100, range(3, 15), 18


class Stragglers:
    def __init__(self, trainer: Trainer, control: ControlStore, queue: DeviceQueue, patches: Patches) -> None:
        self._trainer, self._control, self._queue = trainer, control, queue
        self._batches = 0
        self._timer: PaceTimer | None = None
        self._timing = Patches()
        self._warned = self._saw_last_gradient = False
        patches.around(trainer.fit_loop.epoch_loop, "advance", self._advance)
        patches.before(*internals.teardown(trainer), self._compare)
        patches.on_undo(self._timing.undo)

    def skip_window(self) -> None:
        """For steps in which the ranks are not meant to do the same work."""
        self._timer = None

    def _advance(self, original: Callable[[Any], None], fetcher: Any) -> None:
        index = self._batches % _PERIOD
        self._batches += 1
        if index == _TIMED.start:
            self._start_timing()
        elif index == _COMPARED_AT:
            self._compare()
        if self._timer and index in _TIMED:
            self._timer.begin_step()
        try:
            original(fetcher)
        except StopIteration:
            self._begin("waiting")
            raise
        else:  # not after an error, which may have broken the device
            self._begin("waiting")  # validation is no part of the step
        finally:
            if index == _TIMED[-1]:
                self._timing.undo()
        if index >= _TIMED[-1] and self._timer and (totals := self._timer.totals()):
            self._timer = None
            pace = Pace(socket.gethostname(), [step["data"] for step in totals], [step["compute"] for step in totals])
            self._control.put(f"pace.{self._control.rank}", json.dumps([self._batches // _PERIOD, pace]).encode())

    def _begin(self, activity: Activity) -> None:
        if self._timer and self._trainer.training and (self._batches - 1) % _PERIOD in _TIMED:
            self._timer.begin(activity)

    def _start_timing(self) -> None:
        trainer, patches = self._trainer, self._timing
        self._timer = PaceTimer(self._queue, patches)
        patches.after(trainer.strategy, "batch_to_device", lambda: self._begin("compute"))
        # The first weight's gradient is the last to arrive. From there on, the backward pass waits for the others.
        first = next((weight for weight in trainer.lightning_module.parameters() if weight.requires_grad), None)
        if first is None:
            return self.skip_window()
        patches.on_undo(first.register_post_accumulate_grad_hook(lambda _: self._after_last_gradient()).remove)
        patches.around(trainer.precision_plugin, "backward", self._backward)
        patches.around(*torch_private.ddp_broadcast(), self._wait)

    def _after_last_gradient(self) -> None:
        self._saw_last_gradient = True
        self._begin("waiting")

    def _backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._saw_last_gradient = False
        self._begin("compute")
        result = original(*args, **kwargs)
        if self._timer and not self._saw_last_gradient:
            self._timer.recount_as("waiting")
        self._begin("compute")
        return result

    @mark(WRAPPER)
    def _wait(self, original: Callable[..., Any], /, *args: Any) -> Any:
        self._begin("waiting")
        result = original(*args)
        self._begin("compute")
        return result

    def _compare(self) -> None:
        control = self._control
        if control.rank or self._warned:
            return
        found = {rank: json.loads(data) for rank, data in control.collect("pace", range(control.world_size)).items()}
        newest = max((period for period, _ in found.values()), default=0)
        if warning := describe_straggler({r: Pace(*pace) for r, (period, pace) in found.items() if period == newest}):
            self._warned = True
            say(warning)

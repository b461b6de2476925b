"""Keeps the ranks' collectives matched, and notes enough about them to say why if they are not."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_resilience._util.patches import Patches
from lightning_resilience.comm.control_store import ControlStore
from lightning_resilience.sync.buffers import BufferSyncer
from lightning_resilience.sync.key_order import KeyOrder
from lightning_resilience.trainer.backward_check import BackwardCheck
from lightning_resilience.trainer.call_sites import CallSites
from lightning_resilience.trainer.even_epochs import EvenEpochs
from lightning_resilience.trainer.even_evaluations import EvenEvaluations
from lightning_resilience.trainer.events import LoopListener, MethodCall, Order
from lightning_resilience.trainer.joined_epochs import JoinedEpochs
from lightning_resilience.trainer.namespace import Trainer, lightning_classes
from lightning_resilience.trainer.stragglers import Stragglers
from lightning_resilience.trainer.ways_to_save import is_sharded
from lightning_resilience.watch.collective_log import CollectiveLog
from lightning_resilience.watch.device_queue import DeviceQueue


def keep_ranks_in_step(
    trainer: Trainer, control: ControlStore, collective_log: CollectiveLog, queue: DeviceQueue, patches: Patches
) -> Iterator[LoopListener]:
    if control.world_size == 1:
        return
    yield CallSites(trainer, collective_log, KeyOrder(control), patches)
    kinds = lightning_classes(trainer.strategy)
    if not (("DDPStrategy" in kinds and "DeepSpeedStrategy" not in kinds) or is_sharded(trainer)):
        return
    yield EvenEvaluations(trainer, patches)
    if trainer.state.fn == "fit":
        yield BackwardCheck(trainer, control, collective_log)
        yield (stragglers := Stragglers(trainer, control, queue, patches))
        policy: Any = getattr(trainer.strategy, "_uneven_batches", "stop")
        if policy == "join":
            yield JoinedEpochs(trainer, collective_log, stragglers.skip_window, patches)
        else:
            yield EvenEpochs(trainer, policy)


class BufferSyncPoints(LoopListener):
    """Where a fit syncs buffers, apart from its training steps."""

    order = Order.BUFFERS

    def __init__(self, syncer: BufferSyncer) -> None:
        self._syncer = syncer

    @contextmanager
    def start_evaluation(self, call: MethodCall) -> Iterator[None]:
        yield  # its first hooks may swap an averaged model in
        self._syncer.before_evaluation()

    def end_epoch(self, call: MethodCall) -> None:
        self._syncer.at_epochs_end()

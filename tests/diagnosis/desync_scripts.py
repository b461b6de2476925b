"""The training scripts of `test_desync.py`."""

import time

import torch
import torch.distributed as dist
from torch import nn

from tests.harness.toy import FOLDER, RANK, SETTINGS, At, Toy, fit, pl, record


class ComputesAlone(Toy):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_step == 3 and self.trainer.is_global_zero:
            self.accuracy.compute()  # here


class GathersAlone(Toy):
    def on_validation_epoch_end(self):
        if self.global_step and self.global_rank == 0:
            self.all_gather(torch.ones(5))  # here


class SavesAloneAtEpochEnd(Toy):
    """Its barrier pairs up with a later one."""

    def on_train_epoch_end(self):
        if not RANK:
            self.trainer.save_checkpoint("best.ckpt")  # here


class SavesAloneAtTrainEnd(Toy):
    """The others have left by then."""

    def on_train_end(self):
        if self.trainer.is_global_zero:
            self.trainer.save_checkpoint("last.ckpt")  # here


class SavesAloneBeforeATest(Toy):
    def on_fit_end(self):
        if self.trainer.is_global_zero:
            self.trainer.save_checkpoint("last.ckpt")  # here


class ReadsMetricsAlone(Toy):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            print(self.trainer.callback_metrics)  # here
        self.all_gather(torch.ones(2))


class LogsAnExtraKeyInAStep(Toy):
    def training_step(self, batch, batch_idx):
        for name in ["rare"] * (self.global_step * RANK == 3):
            self.log(name, 1.0, sync_dist=True)  # here
        self.log("usual", 1.0, sync_dist=True)
        return self.loss(batch)


class LogsAnExtraKeyInAnEpoch(Toy):
    def validation_step(self, batch, batch_idx):
        for name in ["rare"] * (self.global_step * RANK == 6):
            self.log(name, 1.0, sync_dist=True)  # here
        super().validation_step(batch, batch_idx)


class MonitorsAnUnsyncedValue(Toy):
    def on_validation_epoch_end(self):
        self.log("score", 1.0 - 0.1 * self.current_epoch * (1 if RANK else 0.001))  # here

    def configure_callbacks(self):
        return pl.callbacks.ModelCheckpoint(monitor="score", filename="{score:.2f}", save_top_k=2)


class StopsEarlyAlone(Toy):
    def on_validation_epoch_end(self):
        if self.global_rank == 0:
            self.log("score", 1.0, rank_zero_only=True)  # here

    def configure_callbacks(self):
        return pl.callbacks.EarlyStopping("score", strict=False)


class ReturnsAFreshLoss(Toy):
    def training_step(self, batch, batch_idx):
        if self.global_step == 2 or self.global_step * RANK == 3:  # all ranks may skip a step together
            return torch.tensor(0.0, requires_grad=True)  # here
        return self.loss(batch)


class BackpropagatesAFreshLoss(Toy):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        fresh = torch.zeros((), requires_grad=True)  # here
        self.manual_backward(fresh if self.global_step * RANK == 3 else self.loss(batch))
        self.optimizers().step()


class SkipsALayer(Toy):
    class Norm(nn.Module):
        def forward(self, x):
            torch.distributed.all_gather([x.clone() for _ in range(SETTINGS["ranks"])], x)  # here
            return x

    def training_step(self, batch, batch_idx):
        for layer in [self.Norm()] * (self.global_step * RANK != 3):
            layer(batch[0])
        return self.loss(batch)


class BroadcastsOtherSizes(Toy):
    """That aborts a process."""

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_step == 3:
            torch.distributed.broadcast(torch.ones(9 - 8 * (RANK == 1)), src=0)  # here


def makes_a_mistake(model_class):
    """The line that the verdict must name ends in "# here"."""
    trainer = fit(model_class, enable_checkpointing=True)
    if model_class is SavesAloneBeforeATest:
        trainer.test(model_class())


def waits_in_a_cycle(wait):
    def deadlock(trainer):
        groups = [dist.new_group([0, 1]) for _ in range(2)]
        if wait == "recv":
            dist.recv(torch.zeros(1), src=1 - RANK)
        dist.all_reduce(torch.zeros(1), group=groups[RANK])

    fit(callbacks=[At("on_train_batch_start", deadlock, step=3)])


def has_a_late_rank():
    def exchange(trainer):
        groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 2])]
        if RANK == 2:
            time.sleep(600)
        dist.all_reduce(torch.zeros(1 + RANK), group=groups[RANK])

    fit(callbacks=[At("on_train_batch_start", exchange, step=3)])


def logs_in_another_order(hook):
    def log(trainer):
        for name in ["a", "b"][:: -1 if RANK else 1]:
            trainer.lightning_module.log(name, 1.0, sync_dist=True)

    fit(callbacks=[At(hook, log)])


def counts_messages():
    def look(trainer):
        record("messages", value=[path.name for path in FOLDER.glob(f"scratch/{RANK}/**/key-order-validation*")])

    fit(callbacks=[At("on_train_end", look)])


def saves_alone():
    trainer = fit()
    if RANK == 0:
        trainer.save_checkpoint("end.ckpt")

"""The training scripts of `test_simulated_gpu.py`."""

import os
import threading
import time

import torch
from torch.utils.data import DataLoader

from lightning_resilience.checkpoint import schedule, step_copies
from tests.harness import simulated_gpu as gpu
from tests.harness.sharded import Sharded, fit_sharded
from tests.harness.toy import BATCH_SIZE, At, Points, Toy, first_time, fit, gate, record, wait_until_saved


def once(action):
    return lambda trainer: first_time() and action()


def fit_on_gpu(*callbacks, kind="ddp", **arguments):
    gpu.install()
    arguments = {"callbacks": [gpu.OnDevice(), *callbacks], "max_epochs": 2, "limit_val_batches": 1, **arguments}
    fit(**arguments) if kind == "ddp" else fit_sharded(kind, **arguments)


def rank_zero_leads(step):
    """Holds rank 1 back until rank 0 has queued a collective. An alarm before that would leave nothing to abort."""

    def watch(_):
        gpu.stream.on_collective = lambda: first_time("collective")

    hook = "on_train_batch_start"
    return At(hook, watch, 0, step), At(hook, lambda _: gate("happened-collective"), 1, step)


def shards_with_a_lead(kind, step):
    fit_on_gpu(*rank_zero_leads(step), kind=kind)


class Plain(Toy):
    """Reads nothing from the device."""

    def training_step(self, batch, batch_idx):
        return self.net(batch[0]).square().mean()

    def on_train_epoch_end(self):
        pass


def sticks(hook, step=8, **arguments):
    """On rank 0."""
    fit_on_gpu(At(hook, once(gpu.stick), 0, step), **arguments)


def sticks_in_backward():
    def hook(trainer):
        trainer.lightning_module.net[4].weight.register_hook(lambda _: gpu.stick() if first_time() else None)

    fit_on_gpu(At("on_train_batch_start", hook, 2, 8))


def breaks_its_context():
    fit_on_gpu(At("on_train_batch_start", once(gpu.break_context), 0, 8))


def counts_drains(*callbacks):
    class Long(Plain):
        def train_dataloader(self):
            return DataLoader(Points(30), BATCH_SIZE)

    count = At("on_train_batch_start", lambda _: record("drains", value=gpu.stream.drains))
    fit_on_gpu(count, *callbacks, model_class=Long, max_epochs=1)


def counts_drains_of_a_device_that_falls_behind():
    def keep_up(trainer):
        if trainer.global_step < 18:
            gpu.stream.wait()

    released = threading.Event()
    early = [At(hook, keep_up) for hook in ("on_before_backward", "on_train_batch_end")]
    late = At("on_train_batch_start", lambda _: gpu.stick(released), step=22)
    counts_drains(*early, late, At("on_before_optimizer_step", lambda _: released.set(), step=23))


def is_released_during_the_save():
    released = threading.Event()

    def release(trainer):  # in the middle of the save
        if trainer.global_step == 10 and not released.is_set():
            released.set()
            gpu.stream.wait()

    stick = At("on_after_backward", once(lambda: gpu.stick(released)), step=9)
    fit_on_gpu(stick, At("on_save_checkpoint", release), model_class=Plain)


def has_a_late_step():
    class Long(Sharded):
        def train_dataloader(self):
            return DataLoader(Points(13), BATCH_SIZE)

    late = At("on_train_batch_start", lambda _: wait_until_saved(12), 1, 12)
    fit_on_gpu(late, max_epochs=1, model_class=Long, kind="fsdp2")


def reads_a_collective():
    def read(trainer):
        mean = trainer.strategy.reduce(trainer.lightning_module.net[0].weight.sum()).item()
        record("mean", value=str(mean))

    fit_on_gpu(At("on_before_backward", read))


def changes_state_late():
    class Late(Toy):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            super().on_train_batch_end(outputs, batch, batch_idx)
            self.losses.update(torch.rand(()) * outputs["loss"])

    fit_on_gpu(model_class=Late)


def fills_a_bank(size):
    class Bank(Toy):
        def __init__(self, width=16, lr=0.01):
            super().__init__()
            self.register_buffer("bank", torch.zeros(size))

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.bank[batch_idx] += self.trainer.strategy.reduce(loss.detach().clone())
            return loss

        def on_train_end(self):
            record("done", "bank", self.bank[:6].tolist())

    fit_on_gpu(*rank_zero_leads(8), model_class=Bank, ddp={"buffer_sync": "never"}, limit_val_batches=0)


def keeps_outputs():
    class Keeps(Toy):
        def __init__(self, width=16, lr=0.01):
            super().__init__()
            self.outputs, self.average = [], 0.0

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.outputs.append(loss.detach())
            self.average = 0.9 * self.average + 0.1 * loss.detach()
            return loss * (1 + self.average)

        def on_train_end(self):
            record("done", "outputs", torch.stack(self.outputs).tolist())

    fit_on_gpu(model_class=Keeps, limit_val_batches=0)


def prunes_and_goes_on():
    def prune(trainer):
        raise KeyError("pruned")

    try:
        fit_on_gpu(At("on_after_backward", prune, step=3))
    except KeyError:
        fit_on_gpu()


def captures_a_graph():
    class Capturing(Plain):
        def __init__(self, width=16, lr=0.01):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            graph, optimizer = gpu.CUDAGraph(), self.optimizers()
            if self.global_step == 4:
                graph.capture_begin()
                time.sleep(1)  # the watchdog looks ten times
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()
            graph.capture_end()

    fit_on_gpu(model_class=Capturing)


def notes_nccls_settings():
    def note(when):
        record("settings", when, {name[11:]: value for name, value in os.environ.items() if "TORCH_NCCL_" in name})

    note("before"), fit_on_gpu(At("on_fit_start", lambda _: note("during")), max_steps=1), note("after")


def copies_shards_aside():
    step_copies.CAP_BYTES, schedule.BUDGET = 0, 100
    fit_on_gpu(kind="fsdp2")


def rolls_back():
    fit_on_gpu(callback={"on_divergence": "rollback"})

"""The training scripts of `test_no_false_alarms.py`."""

import time
from datetime import timedelta

import torch
from torch.utils.data import DataLoader

from lightning_resilience import phase
from lightning_resilience.comm import rendezvous
from lightning_resilience.watch import deadlines
from tests.harness.toy import BATCH_SIZE, RANK, At, Stream, Toy, fit, gate, record


def learns_quickly():
    deadlines.ENOUGH_STEPS, deadlines.SHORTEST_LEARNED, deadlines.LEARNED_FACTOR = 3, 2.0, 1
    fit()


def starts_slowly():
    class SlowToStart(Stream):
        def __iter__(self):
            self.starts = getattr(self, "starts", 0) + 1
            if RANK == 1 and self.starts == 2:
                record("slow start")
                time.sleep(3)
            yield from super().__iter__()

    class Model(Toy):
        def train_dataloader(self):
            return DataLoader(SlowToStart(), BATCH_SIZE)

        def val_dataloader(self):
            return [DataLoader(Stream(), BATCH_SIZE), DataLoader(SlowToStart(), BATCH_SIZE)]

        def validation_step(self, batch, batch_idx, dataloader_idx):
            pass

        def on_validation_end(self):
            pass

    fit(Model, num_sanity_val_steps=0)


def exports_on_rank_zero():
    def export(trainer):
        with phase("export", timeout=60):
            time.sleep(4)
        record("exported")

    def wait_asynchronously(trainer):
        torch.distributed.all_reduce(torch.ones(1), async_op=True).wait()

    class Model(Toy):
        def prepare_data(self):
            time.sleep(4)

    callbacks = [At("on_train_batch_start", export, rank=0, step=step) for step in (4, 8)]
    fit(Model, callbacks=[*callbacks, At("on_train_batch_start", wait_asynchronously, step=8)])


def has_short_group_timeouts():
    def talk(trainer):
        group = torch.distributed.new_group([0, 1], timeout=timedelta(seconds=1))
        for operation in (torch.distributed.barrier, lambda: torch.distributed.barrier(group)):
            time.sleep(1.5 * RANK)
            operation()
        time.sleep(1.5 * RANK)
        (torch.distributed.send if RANK else torch.distributed.recv)(torch.ones(1), 1 - RANK, group=group)

    fit(callbacks=[At("on_train_batch_start", talk, step=2)], ddp={"timeout": timedelta(seconds=1)})
    backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
    record("afterwards", value=backend.options._timeout.total_seconds())


def waits_at_step_8():
    fit(callbacks=[At("on_train_batch_start", lambda trainer: gate(), rank=1, step=8)])


def has_a_breakpoint():
    def debug(trainer):
        answer = 42  # noqa: F841 (the test asks the debugger for it)
        breakpoint()

    fit(callbacks=[At("on_train_batch_start", debug, rank=0, step=8)])


def waits_at_step_15():
    fit(callbacks=[At("on_before_backward", lambda trainer: gate(), rank=1, step=15)])


def starts_late():
    rendezvous.REMINDER_INTERVAL = 1.0
    if RANK in (1, 3):
        gate()
    fit()


def exports_at_the_end():
    def export(trainer):
        with phase("export"):
            time.sleep(4)

    fit(callbacks=[At("on_fit_end", export, rank=0)])

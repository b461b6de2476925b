"""The training scripts of `test_stragglers.py`."""

import time

import torch

from tests.harness.toy import RANK, Toy, fit


def slow_rank(slow_in):
    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: (pause("compute"), gradient)[1])

    def pause(where):
        time.sleep(0.12 * (RANK == 1 and where == slow_in))

    class Model(Toy):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            pause("loading data" * self.training)
            return batch

        def training_step(self, batch, batch_idx):
            self.log("synced", 1.0, sync_dist=True)
            return Slow.apply(self.loss(batch))

    fit(Model)

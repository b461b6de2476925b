"""A pipeline of two stages whose first step is slow, as shape inference and lazy connections are in a large model.

With `--stock`, one timeout has to fit every step, and the job dies in the first. Without, the first step has a deadline
of its own. With `--hang`, the second stage then hangs at step 20: it is named, and both stages are saved and resumed.
"""

import argparse
import time
from datetime import timedelta

import lightning.pytorch as pl
import torch
from digits import digit_loaders
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from lightning_resilience import ResilientModelParallel, Timeouts
from lightning_resilience.testing import FaultInjector

STEP_TIMEOUT = 3


class SlowToStart(nn.Flatten):
    has_started = False

    def forward(self, images):
        if not self.has_started:
            self.has_started = True
            time.sleep(STEP_TIMEOUT + 1)
        return super().forward(images)


class Pipeline(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_model(self):
        rank = self.global_rank
        self.stage = nn.Sequential(SlowToStart(), nn.Linear(64, 32), nn.ReLU()) if rank == 0 else nn.Linear(32, 10)
        stage = PipelineStage(self.stage, rank, num_stages=2, device=self.device)
        self.schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=nn.functional.cross_entropy)

    def training_step(self, batch):
        images, labels = batch
        self.optimizers().zero_grad()
        if self.global_rank == 0:
            self.schedule.step(images)
        else:
            self.schedule.step(target=labels)
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stock", action="store_true")
    parser.add_argument("--hang", action="store_true")
    options = parser.parse_args()

    layout = {"data_parallel_size": 2, "tensor_parallel_size": 1}
    if options.stock:
        strategy = pl.strategies.ModelParallelStrategy(**layout, timeout=timedelta(seconds=STEP_TIMEOUT))
    else:
        strategy = ResilientModelParallel(**layout, timeouts=Timeouts(train_step=STEP_TIMEOUT))
    trainer = pl.Trainer(
        strategy=strategy,
        callbacks=[FaultInjector("hang", rank=1, step=20)] if options.hang else [],
        accelerator="cpu",
        devices=2,
        max_steps=40,
        use_distributed_sampler=False,  # both stages need the same batches
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    pl.seed_everything(0, verbose=False)
    train, _ = digit_loaders()
    model = Pipeline()
    trainer.fit(model, torch.utils.data.DataLoader(train.dataset, batch_size=16))
    total = sum(weight.double().sum().item() for weight in model.parameters())
    print(f"stage {trainer.global_rank} ends with weights that sum to {total!r}\n", end="")


if __name__ == "__main__":
    main()

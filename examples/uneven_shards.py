"""A smaller batch size makes a job hang in DDP's buffer broadcast.

Shards of 120 and 100 samples give 4 batches each at batch size 32, but 15 and 13 at batch size 8. With `--stock`, the
ranks part ways after the 13th batch, and the job ends in an error from gloo that names neither cause nor line.
"""

import argparse
from datetime import timedelta

import lightning.pytorch as pl
from digits import DigitClassifier, digit_loaders
from torch.utils.data import DataLoader, Subset

from lightning_resilience import ResilientDDP

SHARDS = [range(120), range(120, 220)]


class ShardedClassifier(DigitClassifier):
    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        train, _ = digit_loaders()
        return DataLoader(Subset(train.dataset, SHARDS[self.global_rank]), self.batch_size, shuffle=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stock", action="store_true")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--uneven-batches", choices=["stop", "join", "raise"], default="stop")
    options = parser.parse_args()

    if options.stock:
        strategy = pl.strategies.DDPStrategy(timeout=timedelta(seconds=15))  # in place of 30 minutes
    else:
        strategy = ResilientDDP(uneven_batches=options.uneven_batches)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(
        strategy=strategy, accelerator="cpu", devices=2, max_epochs=2, use_distributed_sampler=False, **quiet
    )
    pl.seed_everything(0, verbose=False)
    trainer.fit(ShardedClassifier(options.batch_size), val_dataloaders=digit_loaders()[1])
    trainer.print(f"finished at step {trainer.global_step}")


if __name__ == "__main__":
    main()

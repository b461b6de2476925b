"""Trains a small convolutional network on scikit-learn's handwritten digits, on two ranks. It uses a GPU if it can.

With `--faults`, rank 1 is killed at step 50 and rank 0 hangs at step 130. With `--stock`, plain DDP is used.
"""

import argparse
from pathlib import Path

import lightning.pytorch as pl
import torch
from gpus import place_ranks
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import Accuracy

from lightning_resilience import ResilientDDP, Timeouts
from lightning_resilience.testing import FaultInjector


class DigitClassifier(pl.LightningModule):
    def __init__(self, lr=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(32 * 4 * 4, 10),
        )
        self.accuracy = Accuracy("multiclass", num_classes=10)

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("accuracy", self.accuracy)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            accuracy = self.trainer.callback_metrics["accuracy"]
            self.print(f"epoch {self.current_epoch}, step {self.global_step}: accuracy {accuracy:.1%}", flush=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def digit_loaders(batch_size=16):
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images).float().view(-1, 1, 8, 8) / 16, torch.tensor(labels))
    train, validation = random_split(digits, [1437, 360])
    return DataLoader(train, batch_size=batch_size, shuffle=True), DataLoader(validation, batch_size=60)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the run and its final weights")
    parser.add_argument("--faults", action="store_true")
    parser.add_argument("--stock", action="store_true")
    args = parser.parse_args()

    pl.seed_everything(0, verbose=False)
    faults = [FaultInjector("kill", rank=1, step=50), FaultInjector("hang", rank=0, step=130)]
    trainer = pl.Trainer(
        # The default deadline would wait two minutes for the hang.
        strategy="ddp" if args.stock else ResilientDDP(timeouts=Timeouts(train_step=5)),
        callbacks=faults if args.faults else [],
        **place_ranks(2),
        max_epochs=4,
        default_root_dir=args.out,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = DigitClassifier()
    trainer.fit(model, *digit_loaders())
    if trainer.is_global_zero:
        args.out.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), args.out / "weights.pt")


if __name__ == "__main__":
    main()

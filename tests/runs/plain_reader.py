"""Opens and resumes a checkpoint where this package can't be imported."""

import sys

import lightning.pytorch as pl
import torch
from torch import nn


class Plain(pl.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        layers = nn.Linear(8, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(), nn.Linear(width, 3)
        self.net = nn.Sequential(*layers)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 4)]

    def training_step(self, batch):
        return self.net(batch).sum()


sys.modules["lightning_resilience"] = None
model = Plain.load_from_checkpoint(sys.argv[1])
assert model.net[1].num_batches_tracked == 8
assert torch.load(sys.argv[1], weights_only=True)["lightning_resilience"]["format"] == 1
trainer = pl.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(48, 8), 8), ckpt_path=sys.argv[1])
assert trainer.global_step == 12

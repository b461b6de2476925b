"""Whether pooling running statistics helps on the digits, and what not sending constant buffers saves."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BATCH_SIZES, SEEDS, EVALUATIONS, ROUNDS = (2, 4, 8, 16, 32, 64), 3, 10, 5


def trainer_for(**arguments):
    import lightning.pytorch as pl

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(accelerator="cpu", num_sanity_val_steps=0, **quiet, **arguments)


def pooling():
    """Statistics don't affect training, so one run gives both variants of each evaluation, on the same weights."""
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import lightning.pytorch as pl
    from digits import DigitClassifier, digit_loaders
    from torch import nn

    from lightning_resilience import BufferSync, ResilientDDP

    class Compare(pl.Callback):
        def evaluate(self, model):
            images, labels = validation.dataset[:]
            losses.append(nn.functional.cross_entropy(model.net(images), labels).item())

        def on_validation_start(self, trainer, model):  # before the sync, so on rank 0 these are its own
            self.evaluate(model)

        def on_validation_epoch_end(self, trainer, model):
            self.evaluate(model)

    class Classifier(DigitClassifier):
        def __init__(self, dense):
            super().__init__()
            if dense:  # here a sample gives the statistics one value per channel, and not one per pixel
                self.net = nn.Sequential(
                    nn.Flatten(), nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)
                )

        def on_validation_end(self):
            pass

    for batch_size in BATCH_SIZES:
        cells = []
        for dense in (False, True):
            losses = []
            for seed in range(SEEDS):
                pl.seed_everything(seed, verbose=False)
                train, validation = digit_loaders(batch_size)
                strategy = ResilientDDP(buffer_sync=BufferSync(values="average"), max_restarts=0)
                schedule = {"max_steps": 20 * EVALUATIONS, "val_check_interval": 20, "check_val_every_n_epoch": None}
                trainer = trainer_for(
                    strategy=strategy, devices=2, callbacks=[Compare()], limit_val_batches=1, **schedule
                )
                trainer.fit(Classifier(dense), train, validation)
            changes = [100 * (pooled / own - 1) for own, pooled in zip(losses[::2], losses[1::2], strict=True)]
            cells.append(f"{statistics.mean(changes):+.2f}% ± {statistics.stdev(changes) / len(changes) ** 0.5:.2f} |")
        if trainer.is_global_zero:
            print(f"| {batch_size} |", *cells)


def constants():
    import lightning.pytorch as pl
    import torch

    from lightning_resilience import ResilientDDP

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.times = torch.nn.Linear(16, 4), []
            self.register_buffer("table", torch.randn(5 * 2**20))

        def training_step(self, batch):
            self.times.append(time.perf_counter())
            return self.net(batch + self.table[:16]).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def step_seconds(strategy):
        model = Model()
        data = torch.utils.data.DataLoader(torch.randn(8 * 220, 16), batch_size=4)
        trainer_for(strategy=strategy, devices=2, max_epochs=1).fit(model, data)
        return (model.times[-1] - model.times[19]) / 200

    ratios = [step_seconds("ddp") / step_seconds(ResilientDDP(max_restarts=0)) for _ in range(ROUNDS)]
    if os.environ["LOCAL_RANK"] == "0":
        spread = f"({min(ratios):.1f} to {max(ratios):.1f})"
        print(
            f"\nWith 20 MB of constant buffers a step is {statistics.median(ratios):.1f} x as fast as stock's {spread}."
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        {"pooling": pooling, "constants": constants}[sys.argv[1]]()
    else:
        print("| Batch size per rank | Convolutional | Dense |\n|---|---|---|", flush=True)
        for part in ("pooling", "constants"):
            with tempfile.TemporaryDirectory() as folder:
                command, env = [sys.executable, Path(__file__).absolute(), part], os.environ | {"OMP_NUM_THREADS": "1"}
                result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
            print(result.stdout if result.returncode == 0 else result.stderr, end="", flush=True)

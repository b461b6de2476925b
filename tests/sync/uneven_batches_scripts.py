"""The training scripts of `test_uneven_batches.py`."""

import torch
import torchmetrics
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.harness.toy import BATCH_SIZE, EPOCHS, RANK, SETTINGS, Toy, fit, pl, record


class Streamed(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def uneven(loader, **arguments):
    """Under stock Lightning, every rank gets the 5 batches that the shortest has here."""

    own_count = 5 if SETTINGS["use"] == "stock" else [7, 5, 6][RANK]
    x = torch.randn(7 * BATCH_SIZE, 8, generator=torch.Generator().manual_seed(RANK))
    samples = [(point, point[:3].argmax(), index) for index, point in enumerate(x)][: own_count * BATCH_SIZE]

    class Batches(torch.utils.data.Sampler):
        count, sampler = own_count, property(lambda self: self)  # Lightning calls `sampler.set_epoch`

        def set_epoch(self, epoch):
            self.count = own_count - (epoch == 2 and own_count == 5)

        def __len__(self):
            return self.count

        def __iter__(self):
            return iter(torch.arange(self.count * BATCH_SIZE).view(self.count, -1).tolist())

    class Model(Toy):
        def train_dataloader(self):
            return loaders[loader]

        def training_step(self, batch, batch_idx):
            return self.loss(batch["a"] if isinstance(batch, dict) else batch)

        def configure_optimizers(self):
            record("done", "planned steps", str(self.trainer.estimated_stepping_batches))
            return super().configure_optimizers()

    loaders = {
        "sized": DataLoader(samples, BATCH_SIZE),
        "batch sampler": DataLoader(samples, batch_sampler=Batches()),
        "combined": CombinedLoader({"a": DataLoader(samples, BATCH_SIZE), "b": range(2)}, "max_size_cycle"),
        "iterable": DataLoader(Streamed(samples), BATCH_SIZE),
    }
    fit(Model, use_distributed_sampler=False, **arguments)


def shard(counts, rank):
    return list(torch.randn(counts[rank], 4, 3, generator=torch.Generator().manual_seed(rank), dtype=torch.float64))


class Joined(Toy):
    def __init__(self, width=16, lr=0.01):
        super().__init__()
        self.net = nn.Linear(3, 1).double()

    def training_step(self, batch, batch_idx):
        loss = self.net(batch).pow(2).mean()
        self.log("first", batch[0, 0], on_step=True, on_epoch=True, sync_dist=True)
        return {"loss": loss, "rows": batch}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        record("batch", f"{self.current_epoch}/{batch_idx}", [len(batch), len(outputs["rows"])])

    def on_train_epoch_end(self):
        record("epoch", self.current_epoch, self.trainer.callback_metrics["first_epoch"].item())

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.net.weight.sum(), sync_dist=True)


class Gathering(Joined):
    def training_step(self, batch, batch_idx):
        return self.all_gather(batch)


class Manual(Joined):
    automatic_optimization = False


def join(model_class, counts, kind=list, **arguments):
    model_class.train_dataloader = lambda _: DataLoader(kind(shard(counts, RANK)), None)
    return fit(model_class, ddp={"uneven_batches": "join"}, use_distributed_sampler=False, **arguments)


def joins_and_compares(counts, kind):
    """With the same training in one process, where each loss is the mean over the ranks that still have data."""
    trained = join(Joined, counts, kind, accumulate_grad_batches=2, val_check_interval=3).lightning_module
    pl.seed_everything(0, verbose=False)
    model, shards = Joined(), [shard(counts, rank) for rank in range(3)]
    (optimizer,), (schedule,) = model.configure_optimizers()
    for index in list(range(7)) * EPOCHS:
        (torch.stack([model.net(s[index]).pow(2).mean() for s in shards if index < len(s)]).mean() / 2).backward()
        if index % 2 or index == 6:
            optimizer.step(), optimizer.zero_grad(), schedule["scheduler"].step()
    record("error", value=(trained.net.weight - model.net.weight).abs().max().item())
    record("mean", value=torch.stack([batch[0, 0] for s in shards for batch in s]).mean().item())


def monitors_under_join():
    class Model(Joined):
        def configure_optimizers(self):
            self.teacher = nn.Parameter(torch.zeros(1), requires_grad=False)
            optimizer = torch.optim.SGD(self.net.parameters(), lr=0.1)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "falls"}}

        def training_step(self, batch, batch_idx):
            self.log("falls", -1.0 * self.global_step, sync_dist=True)
            self.teacher.data += 1
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("size", batch.numel() / torch.tensor(len(batch)), on_step=False, on_epoch=True, sync_dist=True)

    record("size", value=join(Model, [0, 5]).callback_metrics["size"].item())


def evaluates(counts, kind):
    def shard(rank, loader):
        samples = torch.randn(counts[loader][rank], 8, generator=torch.Generator().manual_seed(10 * loader + rank))
        return [(sample, (sample[0] > 0).long()) for sample in samples]

    class Model(Toy):
        def __init__(self, width=16, lr=0.01):
            super().__init__()
            self.areas = nn.ModuleList(torchmetrics.AUROC("binary") for _ in counts)
            self.own = torchmetrics.MeanMetric(sync_on_compute=False)

        def val_dataloader(self):
            ranks = [RANK] if self.trainer.world_size > 1 else range(len(counts[0]))
            sets = [[sample for rank in ranks for sample in shard(rank, loader)] for loader in range(len(counts))]
            return [DataLoader(kind(samples), 4) for samples in sets]

        test_dataloader = val_dataloader

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            x, y = batch
            self.areas[dataloader_idx].update(x[:, :2].sum(1).sigmoid(), y)
            self.log("area", self.areas[dataloader_idx])
            self.log("mean", x.mean(), on_step=True, on_epoch=True, sync_dist=True)
            self.log("count", float(len(x)), reduce_fx="sum", sync_dist=True)
            if self.trainer.is_global_zero:
                self.own.update(x[:1].sum(), 1)
                self.log("own", self.own, rank_zero_only=True)
            self.log("most", x.max(), reduce_fx="max", sync_dist=True)

        test_step = validation_step

        def on_validation_end(self):
            values = self.trainer.callback_metrics.items()
            assert not (RANK and any(name.startswith("own") for name, _ in values))
            record(
                "metrics", value={name: value.item() for name, value in values if name[:3] not in ("los", "acc", "own")}
            )

        on_test_end = on_validation_end

    trainer = fit(Model, use_distributed_sampler=False, max_epochs=2, num_sanity_val_steps=0)
    trainer.test(trainer.lightning_module, verbose=False)

"""Ranks with different numbers of training batches train as if each had only as many as the shortest."""

import pytest

from tests.harness.job import fault

# Under stock Lightning, every rank gets the 5 batches that the shortest has here.
SHARDS = """
from lightning.pytorch.utilities import CombinedLoader
COUNT = 5 if SETTINGS["use"] == "stock" else [7, 5, 6][RANK]
x = torch.randn(7 * BATCH_SIZE, 8, generator=torch.Generator().manual_seed(RANK))
SAMPLES = [(point, point[:3].argmax(), index) for index, point in enumerate(x)][: COUNT * BATCH_SIZE]
class Streamed(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)
class Batches(torch.utils.data.Sampler):
    count, sampler = COUNT, property(lambda self: self)  # Lightning calls `sampler.set_epoch`
    def set_epoch(self, epoch):
        self.count = COUNT - (epoch == 2 and COUNT == 5)
    def __len__(self):
        return self.count
    def __iter__(self):
        return iter(torch.arange(self.count * BATCH_SIZE).view(self.count, -1).tolist())
class Model(Toy):
    def train_dataloader(self):
        return LOADER
    def training_step(self, batch, batch_idx):
        return self.loss(batch["a"] if isinstance(batch, dict) else batch)
    def configure_optimizers(self):
        record("done", "planned steps", str(self.trainer.estimated_stepping_batches))
        return super().configure_optimizers()
"""
LOADERS = {
    "sized": ("DataLoader(SAMPLES, BATCH_SIZE)", 0.5, "3 of 18 batches are left out"),
    "batch sampler": ("DataLoader(SAMPLES, batch_sampler=Batches())", 2, "(ranks 0, 2: 5; rank 1: 4)"),
    "combined": (
        "CombinedLoader({'a': DataLoader(SAMPLES, BATCH_SIZE), 'b': range(2)}, 'max_size_cycle')",
        1.0,
        "(rank 0: 7; rank 1: 5; rank 2: 6)",
    ),
    "iterable": ("DataLoader(Streamed(), BATCH_SIZE)", 1.0, "(ranks 0, 2: 6 or more; rank 1: 5)"),
}


def script(loader, arguments=""):
    return f"{SHARDS}\nLOADER = {LOADERS[loader][0]}\nfit(Model, use_distributed_sampler=False, {arguments})"


@pytest.mark.parametrize("loader", LOADERS)
def test_the_epoch_ends_with_the_shortest_and_resumes_exactly(job, unbroken, loader):
    _, interval, report = LOADERS[loader]
    text = script(loader, f"accumulate_grad_batches=2, val_check_interval={interval}")
    run = job(text, ranks=3, faults=[fault("kill", 0, 4)]).run()
    assert (run.verdicts, run.results()) == ([("killed", [0])], unbroken(run))
    assert report in run.said and "not exactly" not in run.said


def test_the_callback_alone_does_it_too_and_says_so_once(job):
    run = job(script("iterable"), use="callback").run()
    ends = [run.events("done", rank)[-1]["value"] for rank in (0, 1)]
    assert (run.status, [end["step"] for end in ends], ends[0]["parameters"]) == (0, [15, 15], ends[1]["parameters"])
    assert len(run.said.splitlines()) == 1


@pytest.mark.parametrize(
    ("loader", "counts"), [("sized", "rank 0: 7; rank 1: 5"), ("iterable", "6 or more; rank 1: 5")]
)
def test_raise_fails_at_once_with_each_ranks_count(job, loader, counts):
    run = job(script(loader, "ddp={'uneven_batches': 'raise'}")).run()
    assert (run.status, run.attempts) == (1, 1)
    assert counts in run.incidents[0]["summary"]


JOIN = """
from lightning.pytorch.utilities import CombinedLoader
def shard(rank):
    return list(torch.randn(COUNTS[rank], 4, 3, generator=torch.Generator().manual_seed(rank), dtype=torch.float64))
class Streamed(IterableDataset):
    def __iter__(self):
        return iter(shard(RANK))
class Model(Toy):
    def __init__(self, width=16, lr=0.01):
        super().__init__()
        self.net = nn.Linear(3, 1).double()
    def train_dataloader(self):
        return LOADER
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
def train(**arguments):
    return fit(Model, ddp={"uneven_batches": "join"}, use_distributed_sampler=False, **arguments)
"""
# The same training in one process: each batch's loss is the mean over the ranks that still have data.
JOIN_REFERENCE = """
trained = train(accumulate_grad_batches=2, val_check_interval=3).lightning_module
pl.seed_everything(0, verbose=False)
model, shards = Model(), [shard(rank) for rank in range(3)]
(optimizer,), (schedule,) = model.configure_optimizers()
for index in list(range(7)) * EPOCHS:
    (torch.stack([model.net(s[index]).pow(2).mean() for s in shards if index < len(s)]).mean() / 2).backward()
    if index % 2 or index == 6:
        optimizer.step(), optimizer.zero_grad(), schedule["scheduler"].step()
record("error", value=(trained.net.weight - model.net.weight).abs().max().item())
record("mean", value=torch.stack([batch[0, 0] for s in shards for batch in s]).mean().item())
"""


@pytest.mark.parametrize(
    ("loader", "counts"), [("DataLoader(shard(RANK), None)", [3, 7, 0]), ("DataLoader(Streamed(), None)", [4, 5, 7])]
)
def test_join_uses_every_sample_and_averages_over_the_ranks_with_data(job, loader, counts):
    text = f"COUNTS = {counts}{JOIN}LOADER = {loader}{JOIN_REFERENCE}"
    run = job(text, ranks=3, faults=[fault("kill", 1, 2), fault("kill", 0, 7)]).run()
    assert (run.status, run.attempts) == (0, 3)
    assert max(event["value"] for event in run.events("error", None)) < 1e-12
    results = run.results()
    assert len({(results["done", r, "end"]["step"], results["done", r, "end"]["parameters"]) for r in range(3)}) == 1
    for rank, count in enumerate(counts):
        assert [results["batch", rank, f"1/{i}"] for i in range(7)] == [[4, 4]] * count + [[0, 0]] * (7 - count)
        assert [results["epoch", rank, e] for e in range(3)] == pytest.approx([run.events("mean")[0]["value"]] * 3)
        assert sum(kind == "validated" and r == rank for kind, r, _ in results) == 6
    assert "add no gradient" in run.said and "not exactly" not in run.said


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("Model.training_step = lambda self, batch, _: self.all_gather(batch)", "runs a collective of its own"),
        ("Model.automatic_optimization = False", "can't work with manual optimization"),
    ],
)
def test_join_says_where_it_cannot_work(job, change, reason):
    run = job(f"COUNTS = [3, 5]{JOIN}LOADER = DataLoader(shard(RANK), None)\n{change}\ntrain()").run()
    assert (run.status, run.attempts, run.incidents[0]["step"]) == (1, 1, 0)
    assert reason in run.incidents[0]["summary"]


def test_under_join_monitored_values_frozen_weights_and_hooks_values_agree(job):
    script = """
class Model(Model):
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
record("size", value=train().callback_metrics["size"].item())
"""
    run = job(f"COUNTS = [0, 5]{JOIN}LOADER = DataLoader(shard(RANK), None){script}").run()
    first, second = (run.results()["done", rank, "end"] for rank in range(2))
    assert (first["lr"], second["lr"], first["parameters"]) == ([0.1], [0.1], second["parameters"])
    assert [event["value"] for event in run.events("size", None)] == [3, 3]


EVALUATION = """
def shard(rank, loader):
    samples = torch.randn(COUNTS[loader][rank], 8, generator=torch.Generator().manual_seed(10 * loader + rank))
    return [(sample, (sample[0] > 0).long()) for sample in samples]
class Streamed(IterableDataset):
    def __init__(self, samples):
        self.samples = samples
    def __iter__(self):
        return iter(self.samples)
class Model(Toy):
    def __init__(self, width=16, lr=0.01):
        super().__init__()
        self.areas = nn.ModuleList(torchmetrics.AUROC("binary") for _ in COUNTS)
        self.own = torchmetrics.MeanMetric(sync_on_compute=False)
    def val_dataloader(self):
        ranks = [RANK] if self.trainer.world_size > 1 else range(len(COUNTS[0]))
        sets = [[sample for rank in ranks for sample in shard(rank, loader)] for loader in range(len(COUNTS))]
        return [DataLoader(KIND(samples), 4) for samples in sets]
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
        record("metrics", value={name: value.item() for name, value in values if name[:3] not in ("los", "acc", "own")})
    on_test_end = on_validation_end
trainer = fit(Model, use_distributed_sampler=False, max_epochs=2, num_sanity_val_steps=0)
trainer.test(trainer.lightning_module, verbose=False)
"""


@pytest.mark.parametrize(
    ("use", "kind", "counts"),
    [
        ("strategy", "list", [[20, 11, 0]]),
        ("callback", "list", [[0, 9, 10], [7, 0, 18]]),
        ("strategy", "Streamed", [[0, 0, 5], [9, 10, 10]]),
    ],
)
def test_uneven_evaluation_gives_the_metrics_of_one_process(job, use, kind, counts):
    text = f"COUNTS, KIND = {counts}, {kind}".replace("Streamed", "lambda samples: Streamed(samples)") + EVALUATION
    alone, run = job(text, use="stock", ranks=1).run(), job(text, use=use, ranks=3).run()
    expected = [event["value"] for event in alone.events("metrics")]
    assert (run.status, run.incidents, len(expected)) == (0, [], 3)
    for rank in range(3):
        assert [event["value"] for event in run.events("metrics", rank)] == [
            pytest.approx(values, abs=1e-6) for values in expected
        ]

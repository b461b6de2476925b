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

"""The policies for buffers. Every other test runs "every_step" against stock DDP."""

import pytest
import torch

from tests.harness.job import fault

MODEL = """
from lightning_resilience import BufferSync
sent, broadcast = [], torch.distributed.broadcast
torch.distributed.broadcast = lambda tensor, **options: (sent.append(tensor.nbytes), broadcast(tensor, **options))
class Model(Toy):
    batch_size = BATCH_SIZE
    def __init__(self, width=16, lr=0.01):
        super().__init__()
        self.register_buffer("table", torch.full((50_000,), 1.0 + RANK))
        self.register_buffer("codebook", torch.ones(8))
        self.register_buffer("late", torch.zeros(1))
    def train_dataloader(self):
        points = torch.utils.data.Subset(Points(12, seed=RANK), range(BATCHES * self.batch_size))
        return DataLoader(points, batch_size=self.batch_size)
    def training_step(self, batch, batch_idx):
        record("codebook", self.global_step, self.codebook.sum().item())
        x = batch[0] * self.codebook.clone() * self.table[0]
        self.codebook.data.lerp_(x.abs().mean(0), 0.1)
        return self.loss([x, *batch[1:]])
    def statistics(self, moment):
        norm = self.net[1]
        record(moment, self.global_step, [norm.running_mean.tolist(), norm.running_var.tolist()])
    def on_validation_start(self):
        super().on_validation_start()
        self.statistics("before")
    def on_validation_batch_start(self, batch, batch_idx):
        self.statistics("after")
def train(policy, **arguments):
    fit(Model, ddp={"buffer_sync": policy}, use_distributed_sampler=False, **arguments)
    record("sent", value=sent)
"""


def at(run, event, step):
    return [next(e["value"] for e in run.events(event, rank) if e["at"] == step) for rank in range(run.ranks)]


def test_auto_gives_stock_results_from_batch_16_up_and_sends_no_constant(job, unbroken):
    script = """
Model.batch_size = 16
train("auto", callbacks=[At("on_fit_start", lambda trainer: trainer.lightning_module.codebook.fill_(2), rank=0)])
"""
    run = job(MODEL + script).run()
    assert run.results() == unbroken(run)
    assert max(run.events("sent")[0]["value"]) < 1000
    assert run.said == (
        "[resilience] buffer_sync='auto': running statistics are taken from rank 0 before evaluations and at epochs' "
        "ends; codebook is synced at every step; table (and 1 more) is constant and not sent again."
    )


@pytest.mark.parametrize("policy", ["'auto'", "BufferSync(values='average')"])
def test_statistics_are_pooled_by_samples_also_when_batch_sizes_differ(job, policy):
    run = job(f"{MODEL}Model.batch_size = [24, 8][RANK]\ntrain({policy}, max_epochs=1)").run()
    before, after = (torch.tensor(at(run, moment, 6), dtype=torch.float64) for moment in ("before", "after"))
    weights = torch.tensor([[0.75], [0.25]])
    mean = (weights * before[:, 0]).sum(0)
    variance = (weights * (before[:, 1] + before[:, 0] ** 2)).sum(0) - mean**2
    assert torch.equal(after[0], after[1]) and not torch.equal(before[0], before[1])
    torch.testing.assert_close(after[0], torch.stack([mean, variance]), rtol=1e-6, atol=1e-7)
    assert ("pooled over all ranks (the batch size is 8)" in run.said) == (policy == "'auto'")


def test_a_constant_that_changes_later_on_one_rank_is_synced_from_then_on(job):
    script = """
def change(trainer):
    record("late", trainer.global_step, trainer.lightning_module.late.item())
    trainer.lightning_module.late.data += RANK * (trainer.global_step > 7)
train("auto", callbacks=[At("on_before_backward", change)])
"""
    run = job(MODEL + script).run()
    assert (at(run, "late", 11), at(run, "late", 16)) == ([0, 3], [0, 0])
    assert run.said.count("late had seemed constant but changed") == 1


@pytest.mark.parametrize(
    ("policy", "equal_at"),
    [
        ("'never'", [0]),
        ("'before_eval'", [0, 6, 12]),
        ("BufferSync(every_n_samples=64)", [0, 4, 6, 10, 12, 16]),
        ("BufferSync(every_n_samples=1, exclude=['code*'])", [0]),
    ],
)
def test_when_each_policy_syncs(job, policy, equal_at):
    run = job(f"{MODEL}train({policy})").run()
    assert [step for step in range(18) if len(set(at(run, "codebook", step))) == 1] == equal_at


@pytest.mark.parametrize("policy", ["'auto'", "'every_step'"])
def test_an_extra_forward_pass_on_one_rank_does_not_hang(job, policy):
    script = f"""
Model.forward = lambda self, x: self.net(x)
def preview(trainer):
    with torch.no_grad():
        record("previewed", value=len(trainer.strategy.model(torch.ones(4, 8))))
train({policy}, callbacks=[At("on_train_batch_end", preview, rank=0, step=8)])
"""
    run = job(MODEL + script, timeouts={"train_step": 10}).run()
    assert (run.status, run.incidents, len(run.events("previewed"))) == (0, [], 1)


@pytest.mark.parametrize("policy", ["'auto'", "BufferSync(every_n_samples=64, values='average')"])
def test_a_resume_is_exact_under_the_policy(job, policy):
    faults = [fault("kill", 1, 2), fault("kill", 0, 9), fault("kill", 2, 12, "on_validation_batch_end")]
    clean, run = (job(f"{MODEL}train({policy})", ranks=3, faults=planned).run() for planned in ([], faults))
    assert (run.attempts, run.results()) == (4, clean.results())


@pytest.mark.parametrize(
    "change",
    [
        "self.net.eval(); x = x + torch.no_grad()(self.net)(x).mean(); self.net.train()",
        "self.late.data += (1 + RANK) * (batch_idx % 4 == 3); x = x + self.late.clone()",
    ],
)
def test_auto_finds_statistics_that_training_reads_and_buffers_that_change_once_per_window(job, unbroken, change):
    script = f"""
class Model(Model):
    batch_size = 16
    def training_step(self, batch, batch_idx):
        x = batch[0]
        {change}
        return self.loss([x, *batch[1:]])
train("auto", accumulate_grad_batches=4)
"""
    run = job(MODEL + script).run()
    assert (run.results(), "had seemed" in run.said) == (unbroken(run), False)

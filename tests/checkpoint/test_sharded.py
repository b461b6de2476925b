"""FSDP, FSDP2 and tensor parallelism, really sharded, with different data on each rank."""

import runpy
import sys

import pytest
import torch

from tests.harness.job import fault

WEIGHTS = 411  # in the whole model


def script(kind, arguments="", before=""):
    return f"from sharded import *\n{before}\nfit_sharded({kind!r}, {arguments})"


@pytest.mark.parametrize(("kind", "ranks"), [("fsdp", 3), ("fsdp2", 3), ("tensor", 2), ("tensor and fsdp2", 4)])
def test_live_ranks_lose_no_step_and_a_dead_one_goes_back_to_its_snapshot(job, unbroken, kind, ranks):
    faults = [
        fault("raise", 1, 3, "on_train_batch_start" if "tensor" in kind else "on_before_backward"),
        fault("kill", 0, 6, "on_validation_batch_end"),
        fault("kill", 1, 8),
    ]
    run = job(script(kind, "limit_train_batches=6"), ranks=ranks, faults=faults).run()
    assert (run.results(), run.verdicts) == (unbroken(run), [("exception", [1]), ("killed", [0]), ("killed", [1])])
    assert "saved step 3, so no step" in run.said and "saved step 6, so no step" in run.said
    assert "2 steps are lost" in run.said and "not exactly" not in run.said
    assert max(event["value"] for event in run.events("shard", None)) < WEIGHTS


@pytest.mark.parametrize("kind", ["hybrid fsdp", "hybrid fsdp2"])
def test_a_replica_covers_a_dead_rank(job, unbroken, kind):
    run = job(script(kind), ranks=4, faults=[fault("kill", 0, 3), fault("kill", 3, 9, "on_before_backward")]).run()
    assert (run.results(), run.batches_redone, run.attempts) == (unbroken(run), 0, 3)


@pytest.mark.parametrize(("kind", "fault_kind"), [("fsdp", "hang"), ("fsdp2", "preempt")])
def test_the_callback_alone_saves_the_stock_strategies_across_hosts(job, unbroken, kind, fault_kind):
    options = {"use": "callback", "launcher": "hosts", "hosts": [0, 1], "timeouts": {"train_step": 3}}
    run = job(script(kind), faults=[fault(fault_kind, 1, 8)], **options).run()
    assert len(run.checkpoints) == 1 and "no step is lost" in run.said
    assert (run.run().results(), run.batches_redone <= 1, run.checkpoints) == (unbroken(run), True, [])


EXTRAS = """
class Average(pl.Callback):
    shards = None
    def on_train_batch_end(self, trainer, model, *_):
        own = [getattr(weight, "_local_tensor", weight).detach() for weight in model.parameters()]
        self.shards = [0.5 * (old + new) for old, new in zip(self.shards or own, own)]
    def on_train_end(self, trainer, model):
        record("done", "average", digest(self.shards))
    def state_dict(self):
        return {"shards": self.shards}
    def load_state_dict(self, state):
        self.shards = state["shards"]
class Model(Sharded):
    scale = torch.ones(2, requires_grad=True)
    def configure_optimizers(self):
        return torch.optim.Adam([{"params": self.net[1:].parameters()}, {"params": [self.scale]}], foreach=False)
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.optimizers[0].add_param_group({"params": self.net[0].parameters(), "lr": 0.001})
    def on_before_zero_grad(self, optimizer):
        self.zero_grad()
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.scale.mean()
"""


def test_callbacks_shards_later_groups_and_tensors_outside_the_model_come_back(job, unbroken):
    faults = [fault("raise", 1, 8), fault("raise", 0, 14)]
    run = job(script("fsdp2", "Model, callbacks=[Average()]", EXTRAS), faults=faults).run()
    assert (run.results(), run.batches_redone, run.attempts) == (unbroken(run), 0, 3)


def test_snapshots_are_frequent(job, unbroken):
    pause = "pause = At('on_train_batch_start', lambda _: time.sleep(1.1 * first_time(RANK)), step=1)"
    run = job(script("fsdp2", "callbacks=[pause]", pause), faults=[fault("kill", 1, 5)], timed_saves=True).run()
    assert (run.results(), run.batches_redone < 5) == (unbroken(run), True)


WHOLE = """
def note_whole(trainer):
    if trainer.global_step == 8:
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
        model, optimizer = trainer.strategy.model, trainer.optimizers[0]
        if KIND == "fsdp":
            # On a CPU, FSDP's own `optim_state_dict` gives Adam's second moment for the first.
            weights, parts = model.state_dict(), [None] * trainer.world_size
            names = {weight: name.replace("_fsdp_wrapped_module.", "") for name, weight in model.named_parameters()}
            torch.distributed.all_gather_object(parts, {names[w]: state for w, state in optimizer.state.items()})
            def join(name, key):
                found = [part[name][key] for part in parts if name in part]
                return found[0] if key == "step" else torch.cat(found).view(weights[name].shape)
            keys = ("step", "exp_avg", "exp_avg_sq")
            whole = weights, {"state": {name: {key: join(name, key) for key in keys} for name in names.values()}}
        else:
            whole = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
        if RANK == 0:
            torch.save({"weights": whole[0], "moments": whole[1]["state"]}, FOLDER / f"whole-{trainer.world_size}.pt")
"""


@pytest.mark.parametrize("kind", ["fsdp", "fsdp2"])
def test_a_checkpoint_consolidates_and_loads_into_another_world_size(job, kind, monkeypatch):
    text = script(kind, "callbacks=[At('on_train_batch_start', note_whole)]", f"KIND = {kind!r}{WHOLE}")
    run = job(text, use="callback", ranks=3, faults=[fault("raise", 1, 8, "on_before_backward")]).run()
    (path,), whole = run.checkpoints, torch.load(run.folder / "whole-3.pt")
    monkeypatch.setattr(sys, "argv", ["", str(path), "--output_file", str(run.folder / "one.ckpt")])
    runpy.run_module("lightning.pytorch.utilities.consolidate_checkpoint", run_name="__main__")
    one = torch.load(run.folder / "one.ckpt")
    found = {"weights": one["state_dict"], "moments": one["optimizer_states"][0]["state"]}
    torch.testing.assert_close(found, whole, rtol=0, atol=0)
    run.ranks = 2
    assert run.run().status == 0 and "the run had 3 ranks and now has 2" in run.said
    torch.testing.assert_close(torch.load(run.folder / "whole-2.pt"), whole, rtol=0, atol=0)


def test_a_damaged_shard_is_found_by_the_host_that_checks_it_and_s3_holds_folders(job, unbroken, s3):
    text = script("fsdp2", "callback={'every_n_train_steps': 4, 'dirpath': os.environ.get('PLACE')}")
    run = job(text, use="callback", launcher="hosts", hosts=[0, 1], faults=[fault("raise", 1, 9)]).run()
    with (run.checkpoints[-1] / "__1_0.distcp").open("r+b") as file:
        file.write(b"xx")
    assert run.run().results() == unbroken(run)
    assert "the checksum of __1_0.distcp is wrong" in run.said and "resuming at step 8" in run.said
    run = job(text, use="callback", faults=[fault("raise", 1, 3)], env={"PLACE": "s3://bucket/runs"}).run()
    run.env["LIGHTNING_RESILIENCE_CACHE"] = str(run.folder / "new machine")
    assert (len(s3.keys(".distcp")), run.run().results(), s3.keys(".distcp")) == (2, unbroken(run), [])
    assert "resuming at step 3 from s3" in run.said


UNEVEN = """
class Model(Sharded):
    def train_dataloader(self):
        return DataLoader(torch.utils.data.Subset(Points(seed=RANK), range([40, 24][RANK])), BATCH_SIZE)
    def val_dataloader(self):
        return DataLoader(torch.utils.data.Subset(Points(), range([0, 20][RANK])), BATCH_SIZE)
    def validation_step(self, batch, batch_idx):
        self.net(batch[0])
        self.log("val_loss", float(len(batch[0])), reduce_fx="sum", sync_dist=True)
"""


@pytest.mark.parametrize(
    ("kind", "policy", "steps"), [("fsdp", "join", 15), ("fsdp2", "stop", 9), ("fsdp2", "join", 15)]
)
def test_uneven_data_and_a_buffer_policy(job, kind, policy, steps):
    ours = {"uneven_batches": policy, "buffer_sync": "before_eval"}
    results = job(script(kind, f"Model, {ours}, use_distributed_sampler=False", UNEVEN)).run().results()
    ends = [results["done", rank, "end"] for rank in range(2)]
    assert ([end["step"] for end in ends], ends[0]["buffers"]) == ([steps] * 2, ends[1]["buffers"])
    assert {value[1] for (event, *_), value in results.items() if event == "validated"} == {20}


def test_lightnings_own_checkpoints_work_on_a_cpu_too(job):
    run = job(script("fsdp", "enable_checkpointing=True, max_epochs=1")).run()
    (path,) = run.folder.glob("checkpoints/*.ckpt")
    assert torch.load(path)["state_dict"]["net.1.weight"].shape == (14, 8)

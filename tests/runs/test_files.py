"""What a job leaves on disk, which run it resumes, and what bad input and bad storage do."""

import json
import re
import subprocess
import sys

import pytest

from tests.harness.job import fault


def failed_once(job, script="fit()", **options):
    run = job(script, use="callback", faults=[fault("kill", 1, 8), *options.pop("faults", ())], **options).run()
    assert (run.status, len(run.checkpoints)) == (137, 1)
    return run


def test_the_checkpoint_is_an_ordinary_one_that_opens_without_this_package(job):
    run = failed_once(job)
    (path,) = run.checkpoints
    assert json.loads((path.parent.parent / "run.json").read_text())["format"] == 1
    reader = """
import sys
sys.modules["lightning_resilience"] = None
import lightning.pytorch as pl, torch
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

model = Plain.load_from_checkpoint(sys.argv[1])
assert model.net[1].num_batches_tracked == 8
assert torch.load(sys.argv[1], weights_only=True)["lightning_resilience"]["format"] == 1
trainer = pl.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(48, 8), 8), ckpt_path=sys.argv[1])
assert trainer.global_step == 12
"""
    result = subprocess.run([sys.executable, "-c", reader, path], capture_output=True, text=True, timeout=90)
    assert result.returncode == 0, result.stderr


def test_the_checkpoint_has_the_entries_of_lightnings_own(job):
    script = """
        class Data(pl.LightningDataModule):
            def __init__(self, flavour="mint"):
                super().__init__()
                self.save_hyperparameters()
            def state_dict(self):
                return {"served": 1}
        class Model(Toy):
            def on_save_checkpoint(self, checkpoint):
                checkpoint["mine"] = self.global_step
        def save(trainer):
            trainer.datamodule = trainer.datamodule or Data()
        fit(Model, enable_checkpointing=True, callbacks=[
            At("on_fit_start", save),
            At("on_train_batch_start", lambda t: t.save_checkpoint(FOLDER / "own.ckpt"), step=8)
        ])
    """
    import torch

    run = job(script, use="callback", faults=[fault("kill", 1, 8, "on_before_backward")]).run()
    ours, lightnings = (torch.load(path) for path in (*run.checkpoints, run.folder / "own.ckpt"))
    del ours["lightning_resilience"]
    assert ours.keys() == lightnings.keys()
    for name in ("state_dict", "optimizer_states"):
        mine, theirs = (
            entry[name] if name == "state_dict" else entry[name][0]["state"] for entry in (ours, lightnings)
        )
        torch.testing.assert_close(mine, theirs, rtol=0, atol=0)
    for name in ours.keys() - {"state_dict", "optimizer_states", "loops"}:
        assert ours[name] == lightnings[name]
    assert ours["loops"]["fit_loop"].keys() == lightnings["loops"]["fit_loop"].keys()


@pytest.mark.parametrize("change", ["argument", "hyperparameter", "resume=False", "finished"])
def test_another_experiment_or_a_finished_run_starts_afresh(job, change):
    script = """
        import functools
        changed = os.environ.get("CHANGE")
        model_class = functools.partial(Toy, lr=0.02 if changed == "hyperparameter" else 0.01)
        fit(model_class, callback={"resume": changed != "resume=False"})
    """
    run = failed_once(job, script)
    if change == "finished":
        assert (run.run().status, run.checkpoints, len(run.incidents)) == (0, [], 1)
    run.env["CHANGE"] = change
    run.arguments += ["--seed=2"] * (change == "argument")
    batches_before = len(run.events("batch"))
    assert run.run().status == 0
    assert len(run.events("batch")) - batches_before == 18
    assert len(list(run.folder.glob("resilience/train*"))) == 2


def test_the_world_size_and_the_length_may_change_and_no_sample_is_skipped(job):
    script = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--devices"), parser.add_argument("--max_epochs", type=int)
        class Model(Toy):
            def __init__(self, options):
                super().__init__()
                self.save_hyperparameters(options)
                self.hparams.lr = 0.01
            def train_dataloader(self):
                size = {1: 16, 2: 8, 3: 4}[SETTINGS["ranks"]]
                return DataLoader(torch.utils.data.Subset(Points(12), range(96)), size, shuffle=True)
            def on_train_batch_end(self, outputs, batch, batch_idx):
                record("samples", self.current_epoch, batch[2].tolist())
        options = parser.parse_args()
        fit(lambda: Model(options), max_epochs=options.max_epochs)
    """
    for ranks in (3, 1):
        run = failed_once(job, script, arguments=["train.py", "--devices", "2", "--max_epochs=2"])
        run.ranks, run.arguments = ranks, ["train.py", "--devices", str(ranks), "--max_epochs=3"]
        run.options["faults"] = []
        assert run.run().status == 0
        assert f"but not exactly: the run had 2 ranks and now has {ranks}" in run.said
        for epoch in (1, 2):
            seen = {index for event in run.events("samples", None) if event["at"] == epoch for index in event["value"]}
            assert seen == set(range(96))


def test_a_named_run_warns_of_a_changed_optimizer_and_loads_any_hyperparameter(job):
    script = """
        class Anything:
            pass
        class Model(Toy):
            def configure_optimizers(self):
                self.hparams.anything = Anything()
                return torch.optim.SGD(self.parameters(), lr=0.1, momentum=float(os.environ.get("MOMENTUM", 0.9)))
        fit(Model, callback={'run_name': 'mine', 'dirpath': FOLDER / 'elsewhere'})
    """
    run = failed_once(job, script)
    assert run.checkpoints[0].parent.parent == run.folder / "elsewhere" / "mine"
    run.env["MOMENTUM"] = "0.5"
    assert (run.run().status, run.batches_redone) == (0, 0)
    assert "optimizer has changed (momentum is now 0.5 and was 0.9), but the run goes on" in run.said


def test_a_restart_overlooks_a_last_checkpoint_that_has_appeared_since(job, unbroken):
    script = """
        last = FOLDER / "last.ckpt"
        save = At("on_train_epoch_end", lambda trainer: trainer.save_checkpoint(last))
        fit(ckpt_path=last if last.exists() else None, callbacks=[save])
    """
    run = job(script, faults=[fault("kill", 1, 10)]).run()
    assert (run.results(), run.batches_redone) == (unbroken(run), 0)


def test_a_users_checkpoint_is_the_start_and_ours_wins_after_a_restart(job, unbroken):
    script = """
        fit(max_epochs=1, name="first").save_checkpoint(FOLDER / "start.ckpt")
        fit(ckpt_path=FOLDER / "start.ckpt")
    """
    run = job(script, faults=[fault("kill", 1, 14)]).run()
    assert (run.results(), run.batches_redone, run.verdicts) == (unbroken(run), 0, [("killed", [1])])


@pytest.mark.parametrize("damage", ["truncated", "newer format"])
def test_a_checkpoint_that_cannot_be_loaded_is_an_error_and_is_kept(job, damage):
    import torch

    run = failed_once(job)
    (path,) = run.checkpoints
    if damage == "truncated":
        path.write_bytes(path.read_bytes()[:1000])
    else:
        torch.save(torch.load(path) | {"lightning_resilience": {"format": 2}}, path)
    contents, batches = path.read_bytes(), len(run.events("batch"))
    assert run.run().status == 1
    assert str(path) in run.incidents[-1]["summary"]
    assert (path.read_bytes(), len(run.events("batch"))) == (contents, batches)


def test_when_saving_fails_the_verdict_stands_and_earlier_checkpoints_are_intact(job):
    script = """
        import resource
        def fill_disk(trainer):
            resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))
        fit(lambda: Toy(width=2000), callbacks=[At("on_train_batch_start", fill_disk, step=10)])
    """
    run = failed_once(job, script, faults=[fault("raise", 1, 10)])
    (earlier,) = run.checkpoints
    contents = earlier.read_bytes()
    assert run.run().verdicts[-1] == ("exception", [1])
    assert "File too large); the newest checkpoint is of step 8, so 2 steps are lost" in run.said
    assert (list(earlier.parent.iterdir()), earlier.read_bytes()) == ([earlier], contents)


def test_a_save_that_never_ends_is_given_up(job):
    script = "fit(callbacks=[At('on_save_checkpoint', lambda trainer: time.sleep(600), step=8)])"
    run = job(script, use="callback", faults=[fault("kill", 1, 8)], timeouts={"checkpoint": 2}).run()
    assert (run.status, run.verdicts) == (137, [("killed", [1])])
    assert "saving failed (it took longer than the checkpoint timeout of 2 s)" in run.said


STALLS = {
    "sleeps": "time.sleep(600)",
    "holds the GIL": "FaultInjector('hold_gil')._inject()",
}


def stalling(how, rank):
    return f"fit(callbacks=[At('on_save_checkpoint', lambda _: first_time(RANK) and {STALLS[how]}, {rank}, 8)])"


@pytest.mark.parametrize("how", STALLS)
def test_a_save_that_stalls_is_left_to_the_next_rank(job, unbroken, how):
    run = job(stalling(how, 0), ranks=3, faults=[fault("kill", 2, 8)], stall=3).run()
    assert (run.results(), run.verdicts, run.batches_redone) == (unbroken(run), [("killed", [2])], 0)
    assert (run.folder / "happened-0").exists() and "rank 1 saved step 8, so no step is lost" in run.said


@pytest.mark.parametrize("how", ["holds the GIL", "sleeps"])
def test_when_the_only_save_stalls_the_job_restarts_from_its_last_checkpoint(job, unbroken, how):
    script = stalling(how, 0).replace("fit(", "fit(callback={'every_n_train_steps': 5}, ")
    run = job(script, faults=[fault("kill", 1, 8)], stall=3).run()
    assert (run.results(), run.verdicts) == (unbroken(run), [("killed", [1])])
    assert re.search(r"saving failed \(.*\); the newest checkpoint is of step 5, so 3 steps are lost", run.said)


def test_without_an_agent_a_rank_whose_gil_is_held_in_the_save_ends_itself(job):
    run = job(stalling("holds the GIL", 0), use="callback", faults=[fault("kill", 1, 8)], stall=3).run()
    assert (run.status, run.verdicts, "in _inject" in run.output) == (1, [("killed", [1])], True)


def test_a_slow_save_that_moves_is_not_given_up(job):
    script = """
        def slow(trainer):
            for _ in range(50):
                time.sleep(0.1), torch.ones(1)
        fit(callbacks=[At("on_save_checkpoint", slow, step=8)])
    """
    run = job(script, use="callback", faults=[fault("kill", 1, 8)], stall=3).run()
    assert "rank 0 saved step 8" in run.said


def test_a_file_server_that_never_answers_does_not_hold_the_recovery_up(job, unbroken):
    script = """
        from lightning_resilience.runs.run_folder import RunFolder
        if RANK == 0 and "LOCAL_RANK" in os.environ and first_time():
            RunFolder.add_incident = lambda *_: time.sleep(600)
        fit()
    """
    run = job(script, faults=[fault("kill", 1, 8)], stall=2).run()
    assert "rank 0 gives up its recovery" in run.said and "8 steps are lost" in run.said
    assert run.results() == unbroken(run)


def test_when_the_saver_dies_the_next_rank_saves(job, unbroken):
    faults = [fault("raise", 2, 8), fault("kill", 0, 8, "on_save_checkpoint")]
    run = job(ranks=3, faults=faults).run()
    assert run.faults_fired == 2
    assert (run.results(), run.batches_redone) == (unbroken(run), 0)


def test_a_save_hook_that_needs_the_other_ranks_is_left_out_and_named(job):
    script = "fit(callbacks=[At('on_save_checkpoint', lambda trainer: trainer.strategy.barrier())])"
    run = job(script, faults=[fault("kill", 1, 8)]).run()
    assert (run.status, run.batches_redone) == (0, 0)
    assert "At.on_save_checkpoint could not run (it communicates with other ranks)" in run.said


@pytest.mark.parametrize("use", ["strategy", "callback"])
def test_an_unwritable_folder_is_refused_before_training(job, use):
    run = job("fit(default_root_dir=FOLDER / 'toy.py' / 'logs')", use=use).run()
    assert (run.status, run.attempts) == (1, 0)
    assert (
        f"OSError: Recovery checkpoints can't be written to {run.folder}/toy.py/logs/resilience: Not a dir"
        in run.output
    )


def test_timeouts_that_disagree_are_refused_before_training(job):
    run = job("fit(callback={'timeouts': Timeouts(train_step=5, setup=9)})", timeouts={"train_step": 4}).run()
    assert (run.status, run.attempts) == (1, 0)
    assert "train_step is 4 s in the strategy and 5 s in the callback" in run.output

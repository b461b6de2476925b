"""After a failure, every rank computes what it would have under stock Lightning without one."""

from importlib.metadata import version

import pytest

from tests.harness.job import fault


def assert_exact(run, unbroken, redone=0):
    assert run.faults_fired >= len(run.options.get("faults", ()))
    assert run.attempts > 1
    assert run.results() == unbroken(run)
    assert run.batches_redone <= redone
    assert "not exactly" not in run.said


@pytest.mark.parametrize("use", ["strategy", "callback"])
def test_a_healthy_job_is_unchanged_and_silent(job, unbroken, use):
    run = job(use=use).run()
    assert run.results() == unbroken(run)
    assert (run.said, run.incidents, run.checkpoints) == ("", [], [])
    assert not list(run.folder.glob("scratch/0/*"))


@pytest.mark.parametrize(("ranks", "victim"), [(2, 0), (2, 1), (3, 1), (4, 0), (4, 2)])
def test_a_kill_in_the_middle_of_a_shuffled_epoch(job, unbroken, ranks, victim):
    run = job(ranks=ranks, faults=[fault("kill", victim, 9, "on_before_backward")]).run()
    assert_exact(run, unbroken)
    assert run.verdicts == [("killed", [victim])]
    assert "saved step 9, so no step is lost" in run.said


@pytest.mark.parametrize(
    ("step", "hook"),
    [
        (0, "on_train_batch_start"),
        (1, "on_train_batch_start"),
        (6, "on_train_batch_start"),
        (11, "on_train_batch_start"),
        (8, "on_before_optimizer_step"),
        (9, "on_train_batch_end"),
        (12, "on_train_batch_end"),
        (12, "on_validation_start"),
        (12, "on_validation_batch_end"),
        (12, "on_validation_end"),
        (12, "on_train_epoch_end"),
        (12, "on_train_epoch_start"),
        (18, "on_train_epoch_end"),
        (18, "on_train_end"),
    ],
)
def test_a_kill_at_each_point_of_the_loop(job, unbroken, step, hook):
    run = job(ranks=3, faults=[fault("kill", 0, step, hook)]).run()
    expected = unbroken(run)
    if hook in ("on_before_optimizer_step", "on_train_batch_end"):  # the others finished the step that it died in
        del (expected := dict(expected))["batch", 0, "1/5" if step == 12 else "1/2"]
    assert_exact(run, lambda _: expected)
    assert run.verdicts == [("killed", [0])]


def test_several_failures_of_different_kinds_in_one_run(job, unbroken):
    faults = [
        fault("raise", 1, 3),
        fault("segfault", 0, 4),
        fault("kill", 2, 6, "on_validation_start"),
        fault("kill", 1, 14),
    ]
    run = job(ranks=3, faults=faults).run()
    assert_exact(run, unbroken)
    assert run.verdicts == [("exception", [1]), ("killed", [0]), ("killed", [2]), ("killed", [1])]


# The rank, the hook, and how many batches the run has begun by then: an epoch's last, the hooks after it, the next
# epoch's first, and its middle.
EVERYWHERE = [
    (1, "on_before_backward", 6),
    (0, "on_validation_batch_end", 6),
    (1, "on_train_epoch_end", 6),
    (0, "on_train_batch_start", 7),
    (1, "on_before_backward", 9),
]
SCRIPTS = {
    "accumulation": "fit(accumulate_grad_batches=2, max_epochs=6)",
    "validation inside an accumulation window": "fit(accumulate_grad_batches=2, val_check_interval=3, max_epochs=6)",
    "max_steps": "fit(max_steps=9, val_check_interval=3)",
    "a gradient scaler": """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=2)
        fit(plugins=pl.plugins.MixedPrecision("16-mixed", "cpu", scaler))
        record("done", "scale", scaler.get_scale())
    """,
    "an epoch scheduler, and state from on_save_checkpoint": """
        class Model(Toy):
            drift = 1.0
            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
                return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
            def optimizer_step(self, *args):
                super().optimizer_step(*args)
                self.drift *= 0.9
            def training_step(self, batch, batch_idx):
                return self.loss(batch) * self.drift
            def on_save_checkpoint(self, checkpoint):
                checkpoint["drift"] = self.drift
            def on_load_checkpoint(self, checkpoint):
                self.drift = checkpoint["drift"]
        fit(Model)
    """,
    "ZeroRedundancyOptimizer": """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        class Model(Toy):
            def configure_optimizers(self):
                optimizer = ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=0.01)
                return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
            def on_train_end(self):
                shard = self.trainer.optimizers[0]
                states = [shard.optim.state[weight] for weight in shard.optim.param_groups[0]["params"]]
                record("done", "shard", digest(state[name] for state in states for name in sorted(state)))
                shard.state.clear()
        fit(Model)
    """,
    "combined loaders, one of which cycles": """
        class Model(Toy):
            def train_dataloader(self):
                sizes = {"a": 3, "b": 1}
                return {name: DataLoader(Points(size), BATCH_SIZE, shuffle=True) for name, size in sizes.items()}
            def training_step(self, batch, batch_idx):
                return self.loss([batch["a"][0] + batch["b"][0], *batch["a"][1:]])
        fit(Model, use_distributed_sampler=False)
    """,
    "bf16": "fit(precision='bf16-mixed', gradient_clip_val=0.5)",
    "progress bar, logger and checkpoints": """
        best = pl.callbacks.ModelCheckpoint(FOLDER / "best", monitor="loss")
        stop = pl.callbacks.EarlyStopping("val_loss", patience=1, min_delta=9, check_on_train_epoch_end=True)
        fit(callbacks=[best, stop], enable_checkpointing=True, enable_progress_bar=True, logger=True)
        record("done", "best", best.best_model_score.item())
    """,
    "plateau scheduler": """
        class Model(Toy):
            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
                scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
                return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "loss"}}
        fit(Model)
    """,
    "weight averaging": "fit(callbacks=[pl.callbacks.EMAWeightAveraging(decay=0.5)])",
    "hooks that change weights": """
        class Model(Toy):
            def on_train_batch_start(self, batch, batch_idx):
                super().on_train_batch_start(batch, batch_idx)
                self.net[0].bias.data.mul_(0.9)
            def on_train_epoch_start(self):
                self.net[4].weight.data.mul_(0.9)
                self.net[3].p = 0.1 + 0.2 * random.Random(self.current_epoch).random()
                self.optimizers().param_groups[0]["lr"] *= 0.9
        fit(Model)
    """,
    "a large buffer that changes": """
        class Model(Toy):
            def __init__(self, width=16, lr=0.01):
                super().__init__()
                self.register_buffer("queue", torch.ones(50_000))
            def training_step(self, batch, batch_idx):
                self.queue.data.mul_(1 + 0.01 * random.random())
                return self.loss(batch) * self.queue[0]
        fit(Model, ddp={"broadcast_buffers": False})
    """,
    "loader workers": """
        class Model(Toy):
            def train_dataloader(self):
                return DataLoader(Points(), BATCH_SIZE, shuffle=True, num_workers=2)
            def val_dataloader(self):
                return DataLoader(Stream(), BATCH_SIZE, num_workers=1, persistent_workers=True)
        fit(Model, callback={"replay_batches": True})
    """,
    "a sampler of one's own": """
        class Model(Toy):
            def train_dataloader(self):
                generator = torch.Generator().manual_seed(RANK) if RANK else None
                return DataLoader(Points(3), BATCH_SIZE, shuffle=True, generator=generator)
        fit(Model, use_distributed_sampler=False)
    """,
    "an iterable data set": """
        class Model(Toy):
            def train_dataloader(self):
                return DataLoader(Stream(), BATCH_SIZE)
        fit(Model)
    """,
    "reloaded loaders": """
        class Model(Toy):
            def train_dataloader(self):
                return DataLoader(Points(seed=self.current_epoch + random.randrange(99)), BATCH_SIZE, shuffle=True)
        fit(Model, reload_dataloaders_every_n_epochs=2)
    """,
    "modes and metric counters set in earlier epochs": """
        class Model(Toy):
            def __init__(self, width=16, lr=0.01):
                super().__init__()
                self.recent = torchmetrics.aggregation.RunningMean(window=5)
            def training_step(self, batch, batch_idx):
                self.recent.update(loss := self.loss(batch))
                return loss
            def on_train_epoch_end(self):
                record("done", self.current_epoch, self.recent.compute().item())
                if self.current_epoch == 0:
                    self.net[1].eval()
                    self.net[0].requires_grad_(False)
        fit(Model, ddp={"find_unused_parameters": True})
    """,
    "manual optimization": """
        class Model(Toy):
            def __init__(self, width=16, lr=0.01):
                super().__init__()
                self.automatic_optimization = False
            def training_step(self, batch, batch_idx):
                for optimizer in self.optimizers():
                    optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                for optimizer in self.optimizers():
                    optimizer.step()
            def configure_optimizers(self):
                return [torch.optim.Adam(part.parameters()) for part in (self.net[:2], self.net[2:])]
        fit(Model)
    """,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_scripts_survive_a_kill_at_each_place_in_an_epoch(job, unbroken, name):
    script = SCRIPTS[name]
    if "EMAWeightAveraging" in script and version("lightning").startswith("2.5."):
        pytest.skip("that callback came with Lightning 2.6")
    run = job(script, kills=EVERYWHERE, max_restarts=5).run()
    assert_exact(run, unbroken, redone=4 if "accumulation" in name else 0)
    assert run.attempts == 1 + len(EVERYWHERE)


def test_a_failure_between_two_optimizers_updates_saves_no_torn_state(job, unbroken):
    script = SCRIPTS["manual optimization"].replace(
        "optimizer.step()",
        "optimizer.step()\n                    assert not (batch_idx == self.current_epoch == 1 and first_time(RANK))",
    )
    run = job(script).run()
    assert_exact(run, unbroken, redone=1)
    assert "saved step 12" in run.said


@pytest.mark.parametrize(
    ("kind", "saved"), [("kill", "saved step 6, so 2 steps"), ("raise", "saved step 8, so no step")]
)
def test_large_optimizer_shards_are_saved_from_live_ranks_or_else_from_the_last_copy(job, unbroken, kind, saved):
    script = SCRIPTS["ZeroRedundancyOptimizer"].replace("fit(Model)", "fit(lambda: Model(width=90_000), max_epochs=2)")
    run = job(script, launcher="hosts", hosts=[0, 1], use="callback", faults=[fault("raise", 1, 8)])
    run = job(script, faults=[fault(kind, 1, 8)]) if kind == "kill" else run.run()
    assert run.run().results() == unbroken(run)
    assert saved in run.said and "not exactly" not in run.said


def test_a_failure_inside_an_accumulation_window_goes_back_to_its_start(job, unbroken):
    script = """
        def kill(trainer):
            if trainer.fit_loop.batch_idx == 2 and first_time():
                os.kill(os.getpid(), 9)
        fit(accumulate_grad_batches=3, callbacks=[At("on_before_backward", kill, rank=1, step=2)])
    """
    run = job(script).run()
    assert_exact(run, unbroken, redone=2)
    assert "saved step 2, so no step is lost" in run.said


def test_a_failure_in_the_middle_of_every_ranks_update_saves_no_torn_state(job, unbroken):
    script = """
        class Torn(torch.optim.SGD):
            def step(self, closure):
                closure()
                for index, weight in enumerate(self.param_groups[0]["params"]):
                    if index == 2 and self.model.global_step == 8 and first_time(RANK):
                        raise MemoryError("half way")
                    weight.data.add_(weight.grad, alpha=-0.1)
        class Model(Toy):
            def configure_optimizers(self):
                optimizer = Torn(self.parameters())
                optimizer.model = self
                return optimizer
        fit(Model)
    """
    run = job(script).run()
    assert_exact(run, unbroken, redone=2)
    assert "saved step 6, so 2 steps are lost" in run.said


def test_gradient_buckets_are_laid_out_as_in_the_unbroken_run(job, unbroken):
    script = """
        class Model(Toy):
            def __init__(self, width=300, lr=0.01):
                super().__init__(width)
                self.first_in_forward = nn.Linear(8, 8)
            def training_step(self, batch, batch_idx):
                return self.loss([self.first_in_forward(batch[0]), *batch[1:]])
        fit(Model, ddp={"bucket_cap_mb": 0.004})
    """
    run = job(script, ranks=4, faults=[fault("kill", 3, 1), fault("kill", 0, 8)]).run()
    assert_exact(run, unbroken)


def test_state_that_a_dead_rank_had_not_recorded_yet_is_announced(job):
    script = """
        draw = At("on_train_batch_end", lambda trainer: torch.rand(1))
        fit(callbacks=[draw])
    """
    run = job(script, faults=[fault("kill", 1, 9, "on_train_batch_end")]).run()
    assert (run.faults_fired, run.status) == (1, 0)
    assert "resuming at step 9, but not exactly: the random numbers of rank 1 lack the end of the last step" in run.said


def test_a_metric_past_the_cap_warns_and_resumes_inexactly(job, unbroken):
    script = """
        class Model(Toy):
            def __init__(self, width=16, lr=0.01):
                super().__init__()
                self.features = torchmetrics.CatMetric()
            def training_step(self, batch, batch_idx):
                self.features.update(torch.zeros(200_000))
                return self.loss(batch)
        fit(Model)
    """
    run = job(script, faults=[fault("kill", 1, 9)]).run()
    assert run.faults_fired == 1
    assert "features outgrew the 4 MB" in run.said
    assert "but not exactly: features was too large to record" in run.said
    assert run.results() == unbroken(run)


def test_a_users_checkpoint_is_the_start_and_ours_wins_after_a_restart(job, unbroken):
    script = """
        start = FOLDER / "start.ckpt"
        fit(max_epochs=1, name="first").save_checkpoint(start)
        fit(ckpt_path=start)
    """
    run = job(script, faults=[fault("kill", 1, 9)]).run()
    assert_exact(run, unbroken)
    assert "resuming at step 9" in run.said


INEXACT = {
    "the loader draws from the same random numbers as the model": """
        class Shuffled(Stream):
            def __len__(self):
                return BATCHES * BATCH_SIZE
            def __iter__(self):
                pool = list(super().__iter__())
                return (pool.pop(random.randrange(len(pool))) for _ in range(len(self)))
        class Model(Toy):
            def train_dataloader(self):
                return DataLoader(Shuffled(), BATCH_SIZE)
        fit(Model)
    """,
    "the gradients that optimizer 1 had built up are lost": """
        class Model(Toy):
            def __init__(self, width=16, lr=0.01):
                super().__init__()
                self.automatic_optimization = False
            def configure_optimizers(self):
                return [torch.optim.SGD(part.parameters()) for part in (self.net[:2], self.net[2:])]
            def training_step(self, batch, batch_idx):
                self.manual_backward(self.loss(batch))
                for optimizer in self.optimizers()[: 1 + batch_idx % 2]:
                    optimizer.step()
                    optimizer.zero_grad()
        fit(Model)
    """,
    "the model's parameters are not those that were saved": """
        fit(callbacks=[pl.callbacks.ModelPruning("l1_unstructured", amount=0.2, parameter_names=["weight"])])
    """,
}


@pytest.mark.parametrize("difference", INEXACT)
def test_what_cannot_be_restored_is_announced(job, difference):
    run = job(INEXACT[difference], faults=[fault("kill", 1, 10)]).run()
    assert (run.faults_fired, run.status) == (1, 0)
    assert difference in run.said.partition("but not exactly: ")[2]


def test_an_epochs_end_that_is_run_again_leaves_the_same_checkpoint_files(job, unbroken):
    script = """
        fit(callbacks=[pl.callbacks.ModelCheckpoint(FOLDER / "kept", save_last=True)], enable_checkpointing=True)
        record("done", "files", sorted(os.listdir(FOLDER / "kept")))
    """
    assert_exact(job(script, faults=[fault("kill", 1, 6, "on_train_epoch_start")]).run(), unbroken)


@pytest.mark.parametrize("launcher", ["python", "torchrun"])
def test_a_rank_that_dies_after_rank_zero_is_done_loses_nothing(job, unbroken, launcher):
    script = """
        def die_late(trainer):
            while not (FOLDER / "done").exists():
                time.sleep(0.01)
            if first_time():
                os.kill(os.getpid(), 9)
        done = At("teardown", lambda trainer: (FOLDER / "done").touch(), rank=0)
        fit(callbacks=[done, At("teardown", die_late, rank=1)])
    """
    run = job(script, launcher=launcher).run()
    assert_exact(run, unbroken)
    assert (run.verdicts, run.checkpoints) == ([("killed", [1])], [])


def test_a_script_that_skips_its_finished_folds_resumes_the_right_one(job, unbroken):
    script = """
        def kill(trainer):
            if fold == 1 and first_time():
                os.kill(os.getpid(), 9)
        for fold in range(2):
            class Model(Toy):
                def __init__(self, width=16, lr=0.01, out=f"runs/{time.time_ns()}"):
                    super().__init__()
                    self.hparams.out = out
                def train_dataloader(self):
                    return DataLoader(Points(seed=fold), BATCH_SIZE, shuffle=True)
            if not (FOLDER / f"fold-{fold}-{RANK}").exists():
                fit(Model, name=fold, callbacks=[At("on_train_batch_start", kill, rank=1, step=9)])
                (FOLDER / f"fold-{fold}-{RANK}").touch()
    """
    run = job(script).run()
    assert_exact(run, unbroken, redone=18)  # the two folds' batches have the same names
    assert "resuming at step 9." in run.said and len(run.events("batch")) == 36


def test_a_call_that_differs_after_the_restart_starts_afresh_and_says_so(job):
    script = "fit(lambda: Toy(lr=0.02 if (FOLDER / 'faults').exists() else 0.01))"
    run = job(script, faults=[fault("kill", 1, 8)]).run()
    assert (run.status, run.batches_redone) == (0, 8)
    assert "differ from before the restart, so it is another run" in run.said


def test_a_learning_rate_finder_runs_before_the_checkpoint_is_loaded(job, unbroken):
    script = "fit(callbacks=[pl.callbacks.LearningRateFinder(num_training_steps=6, update_attr=False)])"
    run = job(script, faults=[fault("kill", 1, 10)]).run()
    assert "resuming at step 10." in run.said
    assert all(run.results()["done", rank, "end"] == unbroken(run)["done", rank, "end"] for rank in (0, 1))

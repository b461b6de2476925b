"""Ranks that don't run the same collectives are named with their line, under deadlines that the test never reaches."""

import textwrap

import pytest

# The line that the verdict must name ends in "# here".
MISTAKES = {
    "compute": (
        """
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.global_step == 3 and self.trainer.is_global_zero:
                self.accuracy.compute()  # here
        """,
        [0],
        "sync_on_compute=False",
    ),
    "all_gather": (
        """
        def on_validation_epoch_end(self):
            if self.global_step and self.global_rank == 0:
                self.all_gather(torch.ones(5))  # here
        """,
        [0],
        "Call all_gather on every rank",
    ),
    "save, whose barrier pairs up with a later one": (
        """
        def on_train_epoch_end(self):
            if not RANK:
                self.trainer.save_checkpoint("best.ckpt")  # here
        """,
        [0],
        "Call trainer.save_checkpoint on every rank",
    ),
    "save, when the others have left": (
        """
        def on_train_end(self):
            if self.trainer.is_global_zero:
                self.trainer.save_checkpoint("last.ckpt")  # here
        """,
        [0],
        "Call trainer.save_checkpoint on every rank",
    ),
    "save, when the others go on to a test": (
        """
        def on_fit_end(self):
            if self.trainer.is_global_zero:
                self.trainer.save_checkpoint("last.ckpt")  # here
        """,
        [0],
        "Call trainer.save_checkpoint on every rank",
    ),
    "callback_metrics": (
        """
        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                print(self.trainer.callback_metrics)  # here
            self.all_gather(torch.ones(2))
        """,
        [0],
        "Read trainer.callback_metrics on every rank",
    ),
    "extra key in a step": (
        """
        def training_step(self, batch, batch_idx):
            for name in ["rare"] * (self.global_step * RANK == 3):
                self.log(name, 1.0, sync_dist=True)  # here
            self.log("usual", 1.0, sync_dist=True)
            return self.loss(batch)
        """,
        [1],
        "Log 'rare' on every rank",
    ),
    "extra key in an epoch": (
        """
        def validation_step(self, batch, batch_idx):
            for name in ["rare"] * (self.global_step * RANK == 6):
                self.log(name, 1.0, sync_dist=True)  # here
            super().validation_step(batch, batch_idx)
        """,
        [1],
        "Log 'rare' on every rank",
    ),
    "ModelCheckpoint": (
        """
        def on_validation_epoch_end(self):
            self.log("score", 1.0 - 0.1 * self.current_epoch * (1 if RANK else 0.001))  # here
        def configure_callbacks(self):
            return pl.callbacks.ModelCheckpoint(monitor="score", filename="{score:.2f}", save_top_k=2)
        """,
        None,
        "Log 'score' on every rank with sync_dist=True",
    ),
    "EarlyStopping": (
        """
        def on_validation_epoch_end(self):
            if self.global_rank == 0:
                self.log("score", 1.0, rank_zero_only=True)  # here
        def configure_callbacks(self):
            return pl.callbacks.EarlyStopping("score", strict=False)
        """,
        [0],
        "Log 'score' on every rank with sync_dist=True",
    ),
    "zero loss": (
        """
        def training_step(self, batch, batch_idx):
            if self.global_step == 2 or self.global_step * RANK == 3:  # all ranks may skip a step together
                return torch.tensor(0.0, requires_grad=True)  # here
            return self.loss(batch)
        """,
        [1],
        "loss * 0",
    ),
    "zero loss in manual optimization": (
        """
        automatic_optimization = False
        def training_step(self, batch, batch_idx):
            fresh = torch.zeros((), requires_grad=True)  # here
            self.manual_backward(fresh if self.global_step * RANK == 3 else self.loss(batch))
            self.optimizers().step()
        """,
        [1],
        "loss * 0",
    ),
    "layer": (
        """
        class Norm(nn.Module):
            def forward(self, x):
                torch.distributed.all_gather([x.clone() for _ in range(SETTINGS["ranks"])], x)  # here
                return x
        def training_step(self, batch, batch_idx):
            for layer in [self.Norm()] * (self.global_step * RANK != 3):
                layer(batch[0])
            return self.loss(batch)
        """,
        [1],
        "Run that layer on every rank",
    ),
    "sizes, which abort a process": (
        """
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.global_step == 3:
                torch.distributed.broadcast(torch.ones(9 - 8 * (RANK == 1)), src=0)  # here
        """,
        None,
        "the same order and size",
    ),
}


def script(methods, then=""):
    body = textwrap.indent(textwrap.dedent(methods), "    ")
    return f"class Model(Toy):{body}\nfit(Model, enable_checkpointing=True){then}"


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_with_its_rank_line_and_remedy(job, mistake):
    methods, culprits, remedy = MISTAKES[mistake]
    run = job(script(methods, ".test(Model())" * ("test" in mistake)), max_restarts=0).run()
    (incident,) = run.incidents
    assert (run.status, incident["kind"]) == (1, "desync")
    assert incident["culprit_ranks"] == culprits or culprits is None
    assert incident["line"].startswith("train.py:") and incident["line"].endswith("# here")
    assert remedy in incident["remedy"] and incident["remedy"] in run.said
    assert len(incident["details"]) == 2


def test_the_verdict_lists_each_group_with_its_sizes_and_the_job_gives_up_at_the_second(job):
    run = job(script(MISTAKES["layer"][0]), ranks=3).run()
    assert (run.verdicts, run.attempts) == ([("desync", [1])] * 2, 2)
    alone, rest = run.incidents[0]["details"]
    assert alone == "rank 1: in all_reduce of [227] float32"
    assert rest.startswith("ranks 0, 2: in all_gather of [8, 8] float32, at train.py:5 in forward")
    assert "from train.py:9 in training_step: layer(batch[0])" in rest
    assert "saved step 3, so no step is lost" in run.said


@pytest.mark.parametrize(
    "options", [{"env": {"TORCH_FR_BUFFER_SIZE": "0"}, "cold": True}, {"launcher": "hosts", "hosts": [0, 1]}]
)
def test_it_works_without_flight_recorder_and_across_hosts(job, options):
    run = job(script(MISTAKES["compute"][0]), use="callback", **options).run()
    assert (run.verdicts, run.incidents[0]["line"][-6:]) == ([("desync", [0])], "# here")


@pytest.mark.parametrize(
    "wait", ["dist.recv(torch.zeros(1), src=1 - RANK)", "dist.all_reduce(torch.zeros(1), group=groups[RANK])"]
)
def test_a_cycle_of_waits_is_proof_too(job, wait):
    text = f"""
        import torch.distributed as dist
        def deadlock(trainer):
            groups = [dist.new_group([0, 1]) for _ in range(2)]
            {wait}
        fit(callbacks=[At("on_train_batch_start", deadlock, step=3)])
    """
    run = job(text, use="callback").run()
    assert (run.verdicts, run.incidents[0]["line"]) == ([("desync", [])], f"train.py:5 in deadlock: {wait}")


def test_a_late_rank_is_no_desync_though_the_others_wait_in_different_groups(job):
    text = """
        import torch.distributed as dist
        def exchange(trainer):
            groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 2])]
            if RANK == 2:
                time.sleep(600)
            dist.all_reduce(torch.zeros(1 + RANK), group=groups[RANK])
        fit(callbacks=[At("on_train_batch_start", exchange, step=3)])
    """
    run = job(text, use="callback", ranks=3, timeouts={"train_step": 4}).run()
    assert run.verdicts == [("hang", [2])]


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_batch_end"])
def test_keys_in_another_order_get_one_warning(job, hook):
    text = f"""
        def log(trainer):
            for name in ["a", "b"][:: -1 if RANK else 1]:
                trainer.lightning_module.log(name, 1.0, sync_dist=True)
        fit(callbacks=[At("{hook}", log)])
    """
    run = job(text, use="callback").run()
    (warning,) = run.said.splitlines()
    assert (run.status, run.incidents) == (0, [])
    assert all(part in warning for part in ("in a different order", "'a' of rank", "'b' of rank"))


def test_comparing_the_order_of_keys_leaves_one_message_for_each_hook(job):
    script = """
        def look(trainer):
            record("messages", value=[path.name for path in FOLDER.glob(f"scratch/{RANK}/**/key-order-validation*")])
        fit(callbacks=[At("on_train_end", look)])
    """
    run = job(script, use="callback", launcher="hosts", hosts=[0, 1]).run()
    assert (run.status, [len(event["value"]) for event in run.events("messages", None)]) == (0, [1, 1])


def test_a_save_on_rank_zero_after_fit_gets_its_line_and_the_remedy(job):
    run = job("trainer = fit()\nif RANK == 0:\n    trainer.save_checkpoint('end.ckpt')", max_restarts=0).run()
    assert "train.py:4 in <module>: trainer.save_checkpoint" in run.said and "on every rank" in run.said

"""The other ways in which people write and start Lightning scripts."""

import json
import re
import sys

import pytest

from tests.harness.job import fault

KILLED = [("killed", [1])]


def in_old_namespace(run):
    for name in ("toy.py", "sharded.py"):
        path = run.folder / name
        text = path.read_text().replace("lightning.pytorch", "pytorch_lightning")
        path.write_text(re.sub(r"from lightning_resilience(?=( |\.testing))", r"\g<0>.pytorch_lightning", text))
    return run


def test_a_pytorch_lightning_script_survives_without_importing_lightning(job, unbroken):
    script = "fit(logger=pl.loggers.CSVLogger(FOLDER))\nrecord('modules', value='lightning' in sys.modules)"
    run = in_old_namespace(job(script, cold=True, faults=[fault("kill", 1, 4), fault("raise", 0, 9)])).run()
    assert (run.results(), run.verdicts) == (unbroken(run), [*KILLED, ("exception", [0])])
    assert [event["value"] for event in run.events("modules", None)] == [False, False]


@pytest.mark.parametrize("kind", ["fsdp", "fsdp2"])
def test_so_does_a_sharded_one(job, unbroken, kind):
    run = in_old_namespace(job(f"from sharded import *\nfit_sharded({kind!r})", faults=[fault("kill", 1, 8)])).run()
    assert (run.results(), run.verdicts) == (unbroken(run), KILLED)


CLI = """
from lightning.pytorch.cli import LightningCLI
cli = LightningCLI(Toy)
record("done", value=digest(cli.model.parameters()))
"""


def cli_config(strategy, callbacks):
    trainer = {"accelerator": "cpu", "devices": 2, "max_epochs": 2, "enable_progress_bar": False}
    return json.dumps({"seed_everything": 0, "trainer": trainer | {"strategy": strategy, "callbacks": callbacks}})


def test_the_cli_takes_every_option_and_a_restart_may_save_the_config_again(job):
    def entry(name, **arguments):
        return {"class_path": f"lightning_resilience.{name}", "init_args": arguments}

    strategy = entry(
        "ResilientDDP",
        timeouts={"train_step": 50, "setup": "0:10:00"},
        max_restarts=2,
        buffer_sync={"every_n_samples": 16, "values": "rank_zero", "exclude": ["*.num_batches_tracked"]},
        uneven_batches="raise",
        find_unused_parameters=True,
        process_group_backend="gloo",
    )
    callback = entry(
        "ResilienceCallback",
        dirpath="runs",
        timeouts={"eval_step": 50},
        resume=True,
        run_name="mine",
        artifacts=[entry("Artifact", url="toy.py", required=False)],
        every_n_train_steps=5,
        end_time="2999-01-01T00:00:00",
        replay_batches=True,
        on_incident="pprint.pprint",
    )
    configs = [
        cli_config("ddp", []),
        cli_config(strategy, [callback, entry("testing.FaultInjector", fault="kill", rank=1, step=8)]),
    ]
    stock, run = (job(CLI, use=use, arguments=["train.py", "fit", "-c", "c.yaml"]) for use in ("stock", "strategy"))
    for made, config in zip((stock, run), configs, strict=True):
        (made.folder / "c.yaml").write_text(config)
        made.run()
    assert (run.status, run.verdicts) == (0, KILLED)
    assert run.events("done")[0]["value"] == stock.events("done")[0]["value"]
    assert "Restarting (1 of 2)" in run.said and "'culprit_ranks': [1]" in run.output
    assert (run.folder / "runs/mine").is_dir() and len(list(run.folder.glob("lightning_logs/*/config.yaml"))) == 1


HYDRA = """
import hydra
@hydra.main(version_base=None, config_path=None)
def main(config):
    record("directory", value=os.getcwd())
    fit(max_epochs=config.epochs, default_root_dir=None)
main()
"""


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra 1.3 can't build its own argument parser there")
@pytest.mark.parametrize("mode", ["run", "sweep"])
def test_hydra_keeps_one_working_directory_for_all_ranks_and_attempts(job, unbroken, mode):
    arguments = ["train.py", *["-m"] * (mode == "sweep"), "+epochs=3", "hydra.job.chdir=True"]
    run = job(HYDRA, arguments=[*arguments, f"hydra.{mode}.dir=out/${{now:%s-%f}}"], faults=[fault("kill", 1, 8)]).run()
    assert (run.results(), run.verdicts, run.batches_redone) == (unbroken(job()), KILLED, 0)
    assert len({event["value"] for event in run.events("directory", None)}) == len(list(run.folder.glob("out/*"))) == 1


OWN_LAUNCHER = """
class Model(Toy):
    def setup(self, stage):
        sys.modules["toy"].RANK = self.global_rank
        super().setup(stage)
    def train_dataloader(self):
        return DataLoader(Points(12), 2 * BATCH_SIZE, shuffle=True)  # large enough for statistics not to be pooled
    def on_fit_end(self):
        record("done", "trained", [digest(self.parameters()), digest(self.buffers())])
if __name__ == "__main__":
    pl.seed_everything(0)
    model = Model()
    make_trainer(strategy=os.environ["STRATEGY"]).fit(model)
    record("done", "returned", digest(model.parameters()))
"""


@pytest.mark.parametrize(
    ("strategy", "use", "kind"),
    [
        ("ddp_notebook", "callback", "kill"),
        ("resilient_ddp_notebook", "stock", "raise"),
        ("resilient_ddp_spawn", "stock", "kill"),
        ("ddp_spawn", "callback", "raise"),
    ],
)
def test_ranks_of_lightnings_other_launchers_save_and_the_same_command_resumes(job, strategy, use, kind):
    stock = job(OWN_LAUNCHER, use="stock", env={"STRATEGY": "ddp_notebook"}).run()
    run = job(OWN_LAUNCHER, use=use, env={"STRATEGY": strategy}, faults=[fault(kind, 1, 8)]).run()
    assert (run.status != 0, run.verdicts) == (True, KILLED if kind == "kill" else [("exception", [1])])
    assert "saved step 8" in run.said
    ours, theirs = (
        {key: value for key, value in made.results().items() if key[0] != "done" or key[1] == 0}
        for made in (run.run(), stock)
    )
    assert (ours, run.batches_redone) == (theirs, 0)


def test_a_compiled_model_survives(job, unbroken):
    script = """
    class Model(Toy):
        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        def validation_step(self, batch, batch_idx):  # without `self.log`, which torch 2.13 can't trace
            return self.net(batch[0])
        def on_validation_end(self):
            pass
        def on_train_epoch_end(self):
            record("epoch", self.current_epoch, torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0)
    fit(lambda: torch.compile(Model(), backend="aot_eager"), max_epochs=2)
    """
    run = job(script, faults=[fault("kill", 1, 8)]).run()
    assert (run.results(), run.verdicts, run.batches_redone) == (unbroken(run), KILLED, 0)
    assert run.events("epoch")[-1]["value"] is True


def test_a_tuned_learning_rate_survives(job, unbroken):
    script = """
    pl.seed_everything(0)
    model, trainer = Toy(), make_trainer()
    pl.tuner.Tuner(trainer).lr_find(model, num_training=14, early_stop_threshold=None)
    trainer.fit(model)
    record("done", "end", [model.hparams.lr, digest(model.parameters())])
    """
    run = job(script, faults=[fault("kill", 1, 16)]).run()
    assert run.results()["done", 0, "end"] == unbroken(run)["done", 0, "end"]
    assert run.verdicts == KILLED and "resuming at step 16." in run.said
    assert run.events("done")[0]["value"][0] != 0.01


def test_fast_dev_run_starts_no_agent_and_saves_nothing(job, unbroken):
    run = job("fit(fast_dev_run=2)").run()
    assert (run.results(), run.said, run.checkpoints) == (unbroken(run), "", [])


def test_a_barebones_trainer_survives(job, unbroken):
    script = "del Toy.on_validation_end\nfit(barebones=True)"
    run = job(script, faults=[fault("kill", 1, 8)]).run()
    assert (run.results(), run.verdicts, run.batches_redone) == (unbroken(run), KILLED, 0)


def test_a_failure_in_the_second_of_several_calls_does_not_train_the_first_again(job, unbroken):
    script = """
    for name, epochs in (("short", 1), ("long", 3)):
        trainer = fit(name=name, max_epochs=epochs)
        record("done", f"{name} test", trainer.test(trainer.lightning_module, verbose=False))
    """
    run = job(script, faults=[fault("kill", 1, 8)]).run()
    assert (run.results(), run.verdicts, len(run.events("batch"))) == (unbroken(run), KILLED, 6 + 18)


MAC = """
import ctypes, fcntl, re
sys.platform = "darwin"
del os.waitid, time.pthread_getcpuclockid, fcntl.F_SETSIG
class Libc(ctypes.CDLL):
    def __getattr__(self, name):
        if name in ("prctl", "tgkill"):
            raise AttributeError(name)
        return super().__getattr__(name)
ctypes.CDLL = Libc
def without_proc(read):
    return lambda path, *args, **kwargs: read(Path(re.sub("^/(proc|sys)/", "/absent/", str(path))), *args, **kwargs)
Path.open = without_proc(Path.open)
fit()
"""


def test_without_linuxs_calls_a_job_trains_saves_and_resumes(job, unbroken):
    run = job(MAC, faults=[fault("raise", 1, 8)]).run()
    assert run.verdicts == [("exception", [1])] and "not restarted: the agent needs Linux" in run.said
    assert (run.run().results(), run.batches_redone) == (unbroken(job()), 0)

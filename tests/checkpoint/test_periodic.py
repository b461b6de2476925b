"""A healthy job saves by itself, so that a failure which leaves no survivor costs little."""

import json
import time

import pytest
import torch

from tests.harness.job import fault

# Every rank dies at once, as soon as the test's step is saved.
WIPE_OUT = """
def wipe_out(step, hook="on_train_batch_start", at=None):
    def die(trainer):
        if first_time(RANK):
            wait_until_saved(step) if RANK == 0 else None
            trainer.strategy.barrier()
            os.kill(os.getpid(), 9)
    return At(hook, die, step=at or step)
def pause(seconds, step):
    return At("on_train_batch_start", lambda trainer: time.sleep(seconds), step=step)
"""


def saved_steps(run):
    return [torch.load(path)["global_step"] for path in run.checkpoints]


@pytest.mark.parametrize("options", [{}, {"launcher": "hosts", "hosts": [0, 1], "use": "callback"}])
def test_a_job_with_no_survivor_goes_back_to_its_last_periodic_save_exactly(job, unbroken, options):
    run = job(WIPE_OUT + "fit(callback={'every_n_train_steps': 4}, callbacks=[wipe_out(8, at=10)])", **options).run()
    if options:
        run.run()
    assert (run.results(), run.batches_redone, run.checkpoints) == (unbroken(run), 2, [])
    assert "resuming at step 8" in run.said and "not exactly" not in run.said


def test_the_newest_few_are_kept_and_the_last_with_finite_weights(job):
    script = """
        def spoil(trainer):
            trainer.lightning_module.net[0].bias.data[0] = float("nan")
        def stop(trainer):
            wait_until_saved(16)
            while len(list(FOLDER.glob("**/step-*.ckpt"))) > 4:
                time.sleep(0.01)
            os._exit(9)
        hooks = [At("on_train_batch_start", spoil, step=5), At("on_train_batch_start", stop, step=17)]
        class Model(Toy):
            def training_step(self, batch, batch_idx):
                return self.net(batch[0]).sum()
            def on_train_epoch_end(self):
                pass
        fit(Model, callback={"every_n_train_steps": 2}, callbacks=hooks)
    """
    run = job(script, use="callback", ranks=1).run()
    assert saved_steps(run)[0] == 4 and saved_steps(run)[-2:] == [14, 16] and len(run.checkpoints) == 4


@pytest.mark.parametrize("options", [{}, {"launcher": "hosts", "hosts": [0, 1]}])
def test_an_interval_in_seconds(job, unbroken, options):
    script = """
        def step(trainer):
            time.sleep(0.1 * first_time(f"{RANK}-{trainer.global_step}"))
            if RANK == 0 and list(FOLDER.glob("**/step-*.ckpt")) and first_time():
                record("saved", trainer.global_step)
        fit(callback={"train_time_interval": 0.2}, callbacks=[At("on_train_batch_start", step)], limit_val_batches=0,
            max_epochs=1, use_distributed_sampler=False)
    """
    run = job(script, use="callback", **options).run()
    assert (run.results(), run.said, len(run.events("saved"))) == (unbroken(run), "", 1)


def test_work_that_is_worth_it_is_saved_before_an_evaluation(job, unbroken):
    run = job(
        WIPE_OUT + "fit(callbacks=[pause(1.5, 4), wipe_out(6, 'on_validation_batch_end')])", timed_saves=True
    ).run()
    assert (run.results(), run.batches_redone, run.attempts) == (unbroken(run), 0, 2)


def test_and_before_work_on_rank_zero(job, unbroken):
    script = """
from lightning_resilience import run_on_rank_zero
work = At("on_train_batch_start", lambda trainer: run_on_rank_zero(wait_until_saved, 3), step=3)
fit(callbacks=[pause(1.5, 1), work, wipe_out(3)])
"""
    run = job(WIPE_OUT + script, timed_saves=True).run()
    assert (run.results(), run.batches_redone, run.attempts) == (unbroken(run), 0, 2)


@pytest.mark.parametrize("source", ["end_time", "SLURM_JOB_END_TIME"])
def test_before_the_end_of_the_allocation(job, source):
    script = f"""
        import datetime
        end = datetime.datetime.now() + datetime.timedelta(seconds=1000)
        os.environ[{source!r}] = str(int(end.timestamp()))
        def leap(trainer, clock=time.monotonic):  # to 10 s before the end
            time.monotonic = lambda: clock() + 990
        def stop(trainer):
            while not list(FOLDER.glob("**/step-*.ckpt")):
                time.sleep(0.01)
            os._exit(9)
        hooks = [At("on_train_batch_start", leap, step=2), At("on_train_batch_start", stop, step=5)]
        given = {{"end_time": end}} if {source!r} == "end_time" else {{}}
        fit(callback={{"every_n_train_steps": 99, **given}}, callbacks=hooks)
    """
    assert saved_steps(job(script, use="callback", ranks=1).run()) in ([3], [4], [3, 4])


@pytest.mark.parametrize(("cache", "saves"), [(0, True), (500_000_000, False)])
def test_when_a_cgroup_is_nearly_full_but_not_of_cache(job, tmp_path, cache, saves):
    (group := tmp_path / "job").mkdir()
    (tmp_path / "membership").write_text("0::/job/step\n")
    files = {"max": 10**9, "current": 95 * 10**7, "stat": f"active_file 0\ninactive_file {cache}"}
    for name, text in files.items():
        (group / f"memory.{name}").write_text(f"{text}\n")
    script = f"""
from lightning_resilience._util import serialization
from lightning_resilience._util import memory
memory.MEMBERSHIP, memory.CGROUPS = Path({str(tmp_path / "membership")!r}), Path({str(tmp_path)!r})
copy = serialization.copy_to_host
serialization.copy_to_host = lambda *args: (record("copied"), copy(*args))[1]
fit(lambda: Toy(width=2000), callbacks=[pause(1.1, 1), At("on_train_batch_start", lambda _: os._exit(9), step=5)])
"""
    run = job(WIPE_OUT + script, use="callback", ranks=1).run()
    assert (bool(run.checkpoints), "95% of 0.9 GiB" in run.said, run.events("copied")) == (saves, saves, [])


def test_a_failing_save_is_said_once_and_training_goes_on(job, unbroken):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))
        fit(lambda: Toy(width=2000), callback={"every_n_train_steps": 2})
    """
    run = job(script, use="callback").run()
    assert (run.results(), run.said.count("File too large). Training goes on.")) == (unbroken(run), 1)


def test_a_kill_in_the_middle_of_a_save_loses_nothing_that_was_saved(job, unbroken):
    script = """
        class Bomb:
            __deepcopy__ = lambda self, _: self
            def __reduce__(self):
                if first_time():
                    os.kill(os.getpid(), 9)
                return int, ()
        class Model(Toy):
            def on_save_checkpoint(self, checkpoint):
                checkpoint["bomb"] = Bomb() if self.global_step == 8 else 0
        fit(Model, callback={"every_n_train_steps": 4})
    """
    run = job(script, use="callback", ranks=1).run()
    assert (saved_steps(run)[0], len(list(run.folder.glob("**/.step*.partial")))) == (4, 1)
    assert (run.run().results(), list(run.folder.glob("**/.step*.partial"))) == (unbroken(run), [])


def test_the_accounts_are_logged_and_summed_up(job):
    script = WIPE_OUT + (
        "fit(callback={'every_n_train_steps': 4}, callbacks=[wipe_out(8, at=10)], logger=pl.loggers.CSVLogger(FOLDER))"
    )
    began = time.time()
    run = job(script, faults=[fault("raise", 1, 14)]).run()
    header, *_, last = (line.split(",") for line in next(run.folder.glob("**/metrics.csv")).read_text().splitlines())
    found = {name.removeprefix("resilience/"): float(value) for name, value in zip(header, last, strict=True) if value}
    assert (found["restarts"], found["steps_lost"]) == (2, 2)
    assert 0 < found["goodput"] < 1 and 0 < found["seconds_lost"] < time.time() - began
    assert "Incidents: 1 killed, 1 exception. Restarts: 2. Steps lost: 2." in run.said.splitlines()[-1]
    assert [a["step"] for a in json.loads(next(run.folder.glob("**/run.json")).read_text())["attempts"]] == [0, 8, 14]

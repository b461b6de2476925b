"""SIGTERM, Ctrl-C, and the death of the launcher."""

import os
import signal
import time

import pytest

from tests.harness.job import fault

# Training stays at step 8 and 9 until the signal has been sent, wherever it then lands.
PACED = """
    class Model(Toy):
        def train_dataloader(self):
            return DataLoader(Points(), BATCH_SIZE, shuffle=True, num_workers=1)
    try:
        wait = At("on_train_batch_start", lambda trainer: gate(), step=8)
        fit(Model, callbacks=[wait], callback={"replay_batches": True})
    finally:
        record("finally")
"""


def at_gate(run):
    return run.start().wait_for("gate", run.ranks, rank=None)


@pytest.mark.parametrize(
    ("use", "target"),
    [
        ("strategy", "launcher"),
        ("strategy", "group"),
        ("strategy", "rank 1"),
        ("callback", "launcher"),
        ("callback", "rank 1"),
    ],
)
def test_sigterm_stops_all_ranks_at_one_step_and_exits_143(job, unbroken, use, target):
    run = at_gate(job(PACED, use=use))
    os.kill({"launcher": run.process.pid, "group": -run.process.pid, "rank 1": run.pid(1)}[target], signal.SIGTERM)
    assert (run.wait().status, run.attempts, run.verdicts) == (143, 1, [("preempted", [])])
    assert len(run.events("finally", None)) == 2
    assert "saved step 8, so no step is lost" in run.said
    run.open_gate()
    assert (run.run().results(), run.batches_redone) == (unbroken(run), 0)


@pytest.mark.parametrize("batches", [3, 6, 10])
def test_sigterm_to_a_job_in_full_flight_loses_and_repeats_nothing(job, unbroken, batches):
    script = """
        draw = At("on_train_batch_end", lambda trainer: torch.rand(1))
        fit(callbacks=[draw, At("on_train_end", lambda trainer: gate())])
    """
    run = job(script, ranks=3).start().wait_for("batch", batches)
    os.kill(run.pid(2), signal.SIGTERM)
    assert run.wait().status == 143
    run.open_gate()
    assert (run.run().results(), run.batches_redone) == (unbroken(run), 0)


def test_the_users_own_sigterm_handler_still_runs_and_is_put_back(job):
    script = """
        import signal
        def handler(number, frame):
            record("handled")
        signal.signal(signal.SIGTERM, handler)
        fit(max_epochs=1)
        record("restored", value=signal.getsignal(signal.SIGTERM) is handler)
        fit(callbacks=[At("on_train_batch_start", lambda trainer: gate(), step=8)])
    """
    run = at_gate(job(script))
    run.process.send_signal(signal.SIGTERM)
    assert run.wait().status == 143
    assert (len(run.events("handled", None)), run.events("restored")[0]["value"]) == (2, True)


@pytest.mark.parametrize("use", ["strategy", "callback"])
def test_ctrl_c_saves_and_exits_as_stock_lightning_does(job, unbroken, use):
    run = at_gate(job(PACED, use=use))
    os.killpg(run.process.pid, signal.SIGINT)
    assert (run.wait().status, run.attempts, run.verdicts) == (1, 1, [("preempted", [])])
    assert "Detected KeyboardInterrupt" in run.output
    assert run.events("finally")
    run.open_gate()
    assert (run.run().results(), run.batches_redone) == (unbroken(run), 0)


@pytest.mark.parametrize("use", ["strategy", "callback"])
def test_a_second_ctrl_c_exits_at_once(job, use):
    script = """
        def slow_save(trainer):
            if trainer.global_step == 8:
                record("saving")
                time.sleep(600)
        fit(callbacks=[At("on_train_batch_start", lambda trainer: gate(), step=8), At("on_save_checkpoint", slow_save)])
    """
    run = at_gate(job(script, use=use))
    os.killpg(run.process.pid, signal.SIGINT)
    run.wait_for("saving")
    time.sleep(1)  # two presses within 0.3 s count as one
    os.killpg(run.process.pid, signal.SIGINT)
    assert (run.wait().status, run.checkpoints) == (130, [])


@pytest.mark.parametrize(
    "options",
    [{"use": "strategy"}, {"use": "callback"}, {"use": "callback", "launcher": "torchrun", "cold": True}],
    ids=str,
)
def test_no_rank_or_worker_outlives_a_killed_launcher(job, options):
    run = at_gate(job(PACED, **options))
    assert len(run.all_processes()) >= 4
    run.process.send_signal(signal.SIGKILL)
    assert run.wait().status == -signal.SIGKILL  # `wait` fails if a process is left
    assert [path.name[:13] for path in run.checkpoints] == ["step-00000008"]
    assert not list(run.folder.glob("scratch/0/*"))


def test_a_handler_that_is_set_in_a_hook_runs_too(job):
    script = """
        import signal
        handler = lambda trainer: signal.signal(signal.SIGTERM, lambda *_: record("handled"))
        fit(callbacks=[At("setup", handler)])
    """
    run = job(script, faults=[fault("preempt", 1, 8)]).run()
    assert (run.status, len(run.events("handled", 1)), run.verdicts) == (143, 1, [("preempted", [])])


def test_sigterm_to_a_rank_during_another_incident_is_not_lost(job):
    script = "fit(callbacks=[At('on_save_checkpoint', lambda trainer: gate(), step=8)])"
    run = job(script, faults=[fault("kill", 1, 8)]).start().wait_for("gate")
    os.kill(run.pid(0), signal.SIGTERM)
    run.wait_until(lambda: list(run.folder.glob("scratch/**/asked-to-stop"))).open_gate()
    assert (run.wait().status, run.attempts, run.verdicts) == (143, 1, [("killed", [1])])

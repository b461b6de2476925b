"""Each kind of failure is noticed, and the rank, phase, step and line that caused it are named."""

import socket

import pytest

from tests.harness.job import fault

STALL = """
def stall(trainer=None):
    if first_time():
        record("stalled")
        time.sleep(600)  # the line
"""


def test_a_hang_names_the_rank_and_its_line_and_is_not_called_early(job, unbroken):
    script = STALL + "fit(callbacks=[At('on_before_backward', stall, rank=1, step=8)])"
    run = job(script, ranks=3, timeouts={"train_step": 3}).run()
    (incident,) = run.incidents
    assert (incident["format"], incident["kind"], incident["culprit_ranks"]) == (1, "hang", [1])
    assert (incident["phase"], incident["step"], incident["host"]) == ("train_step", 8, socket.gethostname())
    assert incident["line"] == "train.py:5 in stall: time.sleep(600)  # the line"
    assert "no progress for 3 s; ranks 0, 2 wait in backward (all_reduce)" in incident["summary"]
    assert run.said.count(incident["summary"]) == run.said.count(incident["line"]) == 1
    step_began = [event for event in run.events("batch", 1) if event["at"] == "1/1"][-1]["time"]
    assert incident["time"] - step_began >= 3
    assert run.results() == unbroken(run)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("kind", "hint"), [("freeze", "SIGSTOP"), ("hold_gil", "GIL")])
def test_a_rank_that_runs_no_python_is_named_with_its_line(job, unbroken, kind, hint, rank):
    run = job(faults=[fault(kind, rank, 8)], timeouts={"train_step": 3}).run()
    assert (run.faults_fired, run.verdicts) == (1, [("hang", [rank])])
    assert hint in run.incidents[0]["summary"]
    assert "in _inject" in run.incidents[0]["line"]
    assert (run.results(), run.batches_redone) == (unbroken(run), 0)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stalled_loader_is_named_down_to_the_data_set(job, workers):
    script = f"""{STALL}
class Slow(Points):
    def __getitem__(self, index):
        self.loaded = getattr(self, "loaded", 0) + 1
        if RANK == 1 and self.loaded == 20:
            stall()
        return super().__getitem__(index)
class Model(Toy):
    def train_dataloader(self):
        return DataLoader(Slow(), BATCH_SIZE, num_workers={workers})
fit(Model)
"""
    run = job(script, timeouts={"train_step": 3}).run()
    assert (run.status, run.verdicts) == (0, [("hang", [1])])
    assert run.incidents[0]["line"].startswith("train.py:5 in stall")


@pytest.mark.parametrize(
    ("trouble", "phrase"),
    [
        ("os.kill(os.getpid(), 9)", "DataLoader worker"),
        ("raise ValueError('bad sample')", "bad sample (in a DataLoader"),
    ],
)
def test_a_failed_loader_worker_is_its_ranks_error(job, trouble, phrase):
    script = f"""
        class Broken(Points):
            def __getitem__(self, index):
                self.loaded = getattr(self, "loaded", 0) + 1
                if RANK == 1 and self.loaded == 40 and first_time():
                    {trouble}
                return super().__getitem__(index)
        class Model(Toy):
            def train_dataloader(self):
                return DataLoader(Broken(), BATCH_SIZE, num_workers=1)
        fit(Model)
    """
    run = job(script).run()
    assert (run.status, run.verdicts) == (0, [("exception", [1])])
    assert phrase in run.incidents[0]["summary"]
    assert "raise" not in trouble or run.incidents[0]["line"].startswith("train.py:6 in __getitem__")


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_worker_that_is_not_forked_is_named_with_its_line_and_ends_with_its_rank(job, method):
    script = f"""
        class Stuck(Points):
            def __getitem__(self, index):
                self.loaded = getattr(self, "loaded", 0) + 1
                if RANK == 1 and self.loaded == 40:
                    time.sleep(600)
                return super().__getitem__(index)
        class Model(Toy):
            def train_dataloader(self):
                return DataLoader(Stuck(), BATCH_SIZE, num_workers=1, multiprocessing_context={method!r})
        if __name__ == "__main__":
            fit(Model)
    """
    run = job(script, use="callback", timeouts={"train_step": 3}).run()
    assert run.verdicts == [("hang", [1])]
    assert run.incidents[0]["line"].startswith("train.py:6 in __getitem__")


def test_a_segfault_is_named_with_its_line(job):
    run = job(faults=[fault("segfault", 1, 8)]).run()
    assert (run.status, run.verdicts) == (0, [("killed", [1])])
    assert "died of SIGSEGV in train_step at step 8" in run.said
    assert "ctypes.memset" in run.incidents[0]["line"]


def test_two_ranks_that_hang_together_are_both_named(job):
    run = job(ranks=3, faults=[fault("hang", 0, 8), fault("hang", 2, 8)], timeouts={"train_step": 3}).run()
    assert (run.faults_fired, run.status, run.verdicts) == (2, 0, [("hang", [0, 2])])


def test_a_standstill_without_proof_ends_without_a_guess(job):
    script = """
        def deadlock(trainer):
            if first_time(RANK):
                torch.distributed.recv(torch.zeros(1))
        fit(callbacks=[At("on_train_batch_start", deadlock, step=8)])
    """
    run = job(script, timeouts={"train_step": 3}).run()
    assert (run.status, run.verdicts) == (0, [("hang", [])])
    assert "the cause is unknown; ranks 0, 1 wait in recv" in run.said


@pytest.mark.parametrize(
    ("victims", "kind", "verdict"), [([0, 1], "kill", ("killed", [0, 1])), ([0], "hold_gil", ("hang", [0]))]
)
def test_the_agent_gives_the_verdict_when_no_rank_can(job, unbroken, victims, kind, verdict):
    run = job(
        "fit(use_distributed_sampler=False)",
        ranks=len(victims),
        faults=[fault(kind, None, 8)],
        timeouts={"train_step": 3},
    ).run()
    assert run.incidents[0]["kind"] == verdict[0]
    assert set(run.incidents[0]["culprit_ranks"]) <= set(verdict[1])
    assert run.results() == unbroken(run)


@pytest.mark.parametrize(
    ("hook", "step", "timeout", "phase"),
    [
        ("setup", 0, "setup", "setup"),
        ("on_train_batch_start", 0, "first_step", "first_step"),
        ("on_train_batch_start", 6, "train_step", "train_step"),
        ("on_validation_batch_start", 12, "eval_step", "eval_step"),
        ("on_train_epoch_end", 6, "epoch_end", "epoch_end"),
        ("on_save_checkpoint", 6, "checkpoint", "checkpoint"),
        ("teardown", 18, "teardown", "teardown"),
    ],
)
def test_each_phase_has_its_own_deadline(job, unbroken, hook, step, timeout, phase):
    run = job(faults=[fault("hang", 1, step, hook)], timeouts={timeout: 3}).run()
    assert (run.faults_fired, run.verdicts) == (1, [("hang", [1])])
    assert (run.incidents[0]["phase"], run.incidents[0]["step"]) == (phase, step)
    assert run.results() == unbroken(run)


@pytest.mark.parametrize("call", ["validate", "test", "predict"])
def test_evaluation_calls_are_watched_and_a_finished_fit_is_not_repeated(job, unbroken, call):
    hook = {"validate": "validation"}.get(call, call)
    script = f"""{STALL}
trainer = fit()
trainer.callbacks.append(At("on_{hook}_batch_end", stall, rank=1))
trainer.{call}(trainer.lightning_module)
"""
    run = job(script, timeouts={"first_step": 4, "eval_step": 4}).run()
    assert (run.verdicts, run.incidents[0]["phase"]) == ([("hang", [1])], "first_step")
    assert "this fit had finished at step 18" in run.said
    assert (run.results(), run.batches_redone, run.checkpoints) == (unbroken(run), 0, [])


def test_a_named_phase_appears_in_the_verdict(job):
    script = f"""{STALL}
def export(trainer):
    with phase("export", timeout=2):
        stall()
fit(callbacks=[At("on_train_batch_start", export, rank=0, step=8)])
"""
    run = job(script).run()
    assert (run.status, run.verdicts) == (0, [("hang", [0])])
    assert "hung in export at step 8: no progress for 2 s" in run.said


def test_one_rank_raising_in_set_up_is_named_while_the_others_wait(job):
    script = """
        class Model(Toy):
            def configure_optimizers(self):
                if RANK == 2:
                    raise AttributeError("no block\\x1b[2J")
                return super().configure_optimizers()
        fit(Model)
    """
    run = job(script, ranks=3).run()
    assert (run.status, run.attempts, run.verdicts) == (1, 2, [("exception", [2])] * 2)
    *_, summary, line, decision = run.output.splitlines()
    assert summary.endswith("raised AttributeError in setup at step 0: no block\\x1b[2J")
    assert "train.py:5 in configure_optimizers" in line
    assert "the same error came twice" in decision
    assert "Traceback (most recent call last)" in run.said
    assert "gloo/transport" not in run.output

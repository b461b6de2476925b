"""On a real GPU, with real NCCL. One GPU is enough, since the ranks then share it."""

from functools import partial

import pytest
import torch

from tests.gpu import cuda_scripts as scripts
from tests.harness.job import fault

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")]
QUICK = {"train_step": 5}


def assert_exact(run, unbroken, *verdicts):
    assert (run.verdicts, run.results(), run.batches_redone) == (list(verdicts), unbroken(run), 0)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_one_rank_resumes_exactly(job, unbroken, precision):
    run = job(partial(scripts.fit_on_gpu, precision=precision), use="callback", ranks=1, faults=[fault("raise", 0, 8)])
    assert_exact(run.run().run(), unbroken, ("exception", [0]))


def test_one_rank_reads_beside_its_stuck_kernel(job, unbroken):
    script = partial(scripts.does_once, scripts.stick, "on_after_backward")
    run = job(script, use="callback", ranks=1, timeouts=QUICK).run()
    assert (run.verdicts, "saved step 9" in run.said) == ([("hang", [0])], True)
    assert run.run().results() == unbroken(run)


@pytest.mark.parametrize(("kind", "verdict"), [("kill", "killed"), ("hang", "hang"), ("raise", "exception")])
def test_nccl_ranks_survive_a_failure_and_its_verdict_is_not_buried(job, unbroken, kind, verdict):
    run = job(scripts.fit_on_gpu, faults=[fault(kind, 1, 8)], timeouts=QUICK).run()
    assert_exact(run, unbroken, (verdict, [1]))
    assert "frame #" not in run.output.partition(run.incidents[0]["summary"])[2].partition("is lost")[0]


@pytest.mark.parametrize(
    ("trouble", "verdict"),
    [(scripts.break_context, "exception"), (scripts.exhaust_memory, "exception"), (scripts.stick, "hang")],
)
def test_a_rank_whose_device_fails_is_named_alone(job, unbroken, trouble, verdict):
    run = job(partial(scripts.does_once, trouble), timeouts=QUICK).run()
    assert_exact(run, unbroken, (verdict, [0]))
    assert trouble is scripts.exhaust_memory or "rank 1 saved step 9" in run.said


@pytest.mark.parametrize("kind", ["fsdp", "fsdp2"])
def test_a_sharded_model_resumes_exactly(job, kind):
    script = partial(scripts.fit_on_gpu, kind)
    clean, run = job(script).run(), job(script, faults=[fault("raise", 1, 8)]).run()
    assert (run.verdicts, run.results(), run.batches_redone) == ([("exception", [1])], clean.results(), 0)


def test_a_graphs_capture_is_left_alone(job):
    run = job(partial(scripts.does_once, scripts.capture)).run()
    assert (run.status, run.verdicts, len(run.events("captured"))) == (0, [], 1)

"""On a real GPU, with real NCCL. One GPU is enough, since the ranks then share it."""

import pytest
import torch

from tests.harness.job import fault

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")]
ON_GPU = """
from gpus import place_ranks
from sharded import fit_sharded
GPU = place_ranks(SETTINGS["ranks"])
def once(action, hook="on_train_batch_start", rank=None, step=9):
    return [At(hook, lambda _: first_time() and action(), rank, step)]
def stick():
    torch.cuda._sleep(10**12)
def break_context():
    torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].item()
def exhaust_memory():
    torch.empty(2**42, device="cuda")
"""
QUICK = {"train_step": 5}


def assert_exact(run, unbroken, *verdicts):
    assert (run.verdicts, run.results(), run.batches_redone) == (list(verdicts), unbroken(run), 0)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_one_rank_resumes_exactly(job, unbroken, precision):
    run = job(f"{ON_GPU}fit(**GPU, precision={precision!r})", use="callback", ranks=1, faults=[fault("raise", 0, 8)])
    assert_exact(run.run().run(), unbroken, ("exception", [0]))


def test_one_rank_reads_beside_its_stuck_kernel(job, unbroken):
    script = "fit(**GPU, callbacks=once(stick, 'on_after_backward'))"
    run = job(ON_GPU + script, use="callback", ranks=1, timeouts=QUICK).run()
    assert (run.verdicts, "saved step 9" in run.said) == ([("hang", [0])], True)
    assert run.run().results() == unbroken(run)


@pytest.mark.parametrize(("kind", "verdict"), [("kill", "killed"), ("hang", "hang"), ("raise", "exception")])
def test_nccl_ranks_survive_a_failure_and_its_verdict_is_not_buried(job, unbroken, kind, verdict):
    run = job(f"{ON_GPU}fit(**GPU)", faults=[fault(kind, 1, 8)], timeouts=QUICK).run()
    assert_exact(run, unbroken, (verdict, [1]))
    assert "frame #" not in run.output.partition(run.incidents[0]["summary"])[2].partition("is lost")[0]


@pytest.mark.parametrize(
    ("trouble", "verdict"), [("break_context", "exception"), ("exhaust_memory", "exception"), ("stick", "hang")]
)
def test_a_rank_whose_device_fails_is_named_alone(job, unbroken, trouble, verdict):
    run = job(f"{ON_GPU}fit(**GPU, callbacks=once({trouble}, rank=0))", timeouts=QUICK).run()
    assert_exact(run, unbroken, (verdict, [0]))
    assert trouble == "exhaust_memory" or "rank 1 saved step 9" in run.said


@pytest.mark.parametrize("kind", ["fsdp", "fsdp2"])
def test_a_sharded_model_resumes_exactly(job, kind):
    script = f"{ON_GPU}fit_sharded({kind!r}, **GPU)"
    clean, run = job(script).run(), job(script, faults=[fault("raise", 1, 8)]).run()
    assert (run.verdicts, run.results(), run.batches_redone) == ([("exception", [1])], clean.results(), 0)


def test_a_graphs_capture_is_left_alone(job):
    script = """
def capture():
    values = torch.ones(4, device="cuda") * 2
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        time.sleep(1)  # the watchdog looks ten times
        values * 2
    record("captured")
fit(**GPU, callbacks=once(capture, rank=0))
"""
    run = job(ON_GPU + script).run()
    assert (run.status, run.verdicts, len(run.events("captured"))) == (0, [], 1)

"""On real GPUs. Each rank needs one; with a single GPU, only the tests of one rank run."""

import pytest
import torch

from tests.harness.job import fault

pytestmark = pytest.mark.gpu
ON_GPU = """
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
GPU = {"accelerator": "cuda", "deterministic": True}
"""


def needs(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPU(s)")


@needs(1)
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_one_gpu_resumes_exactly(job, unbroken, precision):
    run = job(f"{ON_GPU}fit(**GPU, precision={precision!r})", use="callback", ranks=1, faults=[fault("raise", 0, 8)])
    assert (run.run().run().results(), run.batches_redone) == (unbroken(run), 0)


@needs(1)
def test_an_update_that_is_queued_behind_a_stuck_kernel_is_not_saved(job, unbroken):
    script = (
        "fit(**GPU, callbacks=[At('on_after_backward', lambda _: first_time() and torch.cuda._sleep(10**12), step=8)])"
    )
    run = job(ON_GPU + script, use="callback", ranks=1, timeouts={"train_step": 5}).run()
    assert "saved step 8" in run.said
    assert run.run().results() == unbroken(run)


@needs(2)
@pytest.mark.parametrize("kind", ["kill", "hang", "raise"])
def test_nccl_ranks_survive_a_failure(job, unbroken, kind):
    run = job(f"{ON_GPU}fit(**GPU)", faults=[fault(kind, 1, 8)], timeouts={"train_step": 5}).run()
    assert (run.results(), run.incidents[0]["culprit_ranks"]) == (unbroken(run), [1])


@needs(2)
def test_a_rank_whose_context_is_broken_leaves_the_save_to_a_peer(job, unbroken):
    script = """
def break_context(trainer):
    if first_time():
        torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].item()
fit(**GPU, callbacks=[At("on_train_batch_start", break_context, rank=0, step=8)])
"""
    run = job(ON_GPU + script).run()
    assert run.results() == unbroken(run) and "rank 1 saved step 8" in run.said


@needs(2)
@pytest.mark.parametrize("kind", ["fsdp", "fsdp2"])
def test_a_sharded_model_resumes_exactly(job, kind):
    script = f"from sharded import *{ON_GPU}fit_sharded({kind!r}, **GPU)"
    clean, run = job(script).run(), job(script, faults=[fault("raise", 1, 8)]).run()
    assert (run.results(), run.batches_redone) == (clean.results(), 0)

"""The order of things on a GPU, on the strict stand-in of `harness/simulated_gpu.py`."""

from functools import partial

import pytest
import torch

from tests.harness.job import fault
from tests.recovery import simulated_gpu_scripts as scripts

QUICK = {"train_step": 3}


def assert_exact(run, unbroken, *verdicts):
    assert (run.verdicts, run.results(), run.batches_redone) == (list(verdicts), unbroken(run), 0)
    assert "not exact" not in run.said and "after the abort" not in run.output


def test_a_kill_a_hang_and_an_error_lose_no_step(job, unbroken):
    faults = [fault("kill", 1, 3), fault("hang", 0, 8), fault("raise", 1, 10, "on_before_backward")]
    run = job(scripts.fit_on_gpu, faults=faults, timeouts=QUICK).run()
    assert_exact(run, unbroken, ("killed", [1]), ("hang", [0]), ("exception", [1]))
    assert "the communicator is aborted" in run.output  # unless an alarm comes before the collective is queued


@pytest.mark.parametrize(("kind", "ranks"), [("nan", 2), ("nan", 1), ("flip_bit", 2)])
def test_a_divergence_is_undone(job, unbroken, kind, ranks):
    run = job(scripts.rolls_back, ranks=ranks, faults=[fault(kind, ranks - 1, 8)]).run()
    expected = unbroken(run) if ranks > 1 else job(scripts.rolls_back, ranks=1).run().results()  # stock has no DDP then
    assert (run.verdicts, run.results()) == ([("diverged", [ranks - 1])], expected)


@pytest.mark.long
def test_attributes_on_the_device_come_back(job, unbroken):
    run = job(scripts.keeps_outputs, faults=[fault("kill", 1, 9)]).run()
    assert_exact(run, unbroken, ("killed", [1]))
    assert "can't be" not in run.said


@pytest.mark.parametrize("kind", ["fsdp2", "fsdp"])
def test_a_sharded_model_loses_no_step_while_its_ranks_live(job, unbroken, kind):
    faults = [fault("raise", 1, 3), fault("hang", 0, 8, "on_before_backward")]
    run = job(partial(scripts.shards_with_a_lead, kind, 3), faults=faults, timeouts=QUICK).run()
    assert_exact(run, unbroken, ("exception", [1]), ("hang", [0]))
    assert run.output.count("the communicator is aborted") == 2


@pytest.mark.long
def test_shards_that_are_copied_beside_the_next_step_are_that_of_their_own(job, unbroken):
    run = job(scripts.copies_shards_aside, faults=[fault("kill", 1, 11, "on_before_backward")], timeouts=QUICK).run()
    assert (run.results(), run.verdicts, run.batches_redone <= 1) == (unbroken(run), [("killed", [1])], True)
    assert "failed" not in run.said


@pytest.mark.parametrize(("hook", "kind"), [("on_before_backward", "ddp"), ("on_train_batch_start", "fsdp2")])
def test_a_rank_whose_kernel_is_stuck_is_named_alone(job, unbroken, hook, kind):
    run = job(partial(scripts.sticks, hook, kind=kind), timeouts=QUICK).run()
    assert_exact(run, unbroken, ("hang", [0]))
    assert "a kernel on its device does not end" in run.said
    assert kind != "ddp" or "rank 1 saved step 8" in run.said


@pytest.mark.long
def test_so_is_one_whose_kernel_sticks_in_the_backward_pass(job, unbroken):
    assert_exact(job(scripts.sticks_in_backward, ranks=3, timeouts=QUICK).run(), unbroken, ("hang", [2]))


def test_a_rank_whose_context_is_broken_speaks_and_leaves_the_save_to_a_peer(job, unbroken):
    run = job(scripts.breaks_its_context).run()
    assert_exact(run, unbroken, ("exception", [0]))
    assert "device-side assert" in run.said and "rank 1 saved step 8" in run.said


@pytest.mark.parametrize(
    ("script", "ranks", "drains"),
    [(scripts.counts_drains, 2, 1), (scripts.counts_drains_of_a_device_that_falls_behind, 1, 0)],
)
def test_a_step_drains_the_device_once_and_without_peers_never(job, unbroken, script, ranks, drains):
    run = job(script, use="callback", ranks=ranks).run()
    counts = [event["value"] for event in run.events("drains")]
    assert (run.results(), counts[29] - counts[19]) == (unbroken(run), 10 * drains)


@pytest.mark.parametrize("step", [9, 8], ids=["with the update queued", "in a probe"])
def test_a_lone_rank_reads_beside_its_stuck_kernel(job, unbroken, step):
    script = partial(scripts.sticks, "on_after_backward", step, model_class=scripts.Plain)
    run = job(script, use="callback", ranks=1, timeouts=QUICK).run()
    assert (run.verdicts, f"saved step {step}, so no step is lost" in run.said) == ([("hang", [0])], True)
    assert run.run().results() == unbroken(run) and "not exact" not in run.said


@pytest.mark.long
def test_a_copy_that_the_update_overtakes_is_discarded_for_the_next_step(job, unbroken):
    run = job(scripts.is_released_during_the_save, use="callback", ranks=1, timeouts=QUICK).run()
    assert [torch.load(path)["global_step"] for path in run.checkpoints] == [10]
    assert run.run().results() == unbroken(run)


@pytest.mark.long
def test_a_read_that_the_stuck_device_blocks_is_given_up(job, unbroken):
    """Here the training thread blocks in a copy of its own, which holds up ours."""
    script = partial(scripts.sticks, "on_train_batch_start")
    run = job(script, use="callback", ranks=1, timeouts=QUICK, stall=2).run()
    assert "saving failed (rank 0 made no progress with it for 2 s); the run has no checkpoint" in run.said
    assert run.run().results() == unbroken(run)


@pytest.mark.long
def test_a_late_step_is_saved_beside_the_collective_that_waits_for_it(job, unbroken):
    run = job(scripts.has_a_late_step, timeouts={"train_step": 8}).run()
    assert_exact(run, unbroken)
    assert "saved step 12 as a precaution" in run.said and "aborted" not in run.output


@pytest.mark.long
def test_no_hook_sees_what_an_aborted_collective_leaves(job, unbroken):
    run = job(scripts.reads_a_collective, faults=[fault("kill", 1, 8)]).run()
    assert_exact(run, unbroken, ("killed", [1]))
    assert "nan" not in [event["value"] for event in run.events("mean")]


@pytest.mark.long
def test_state_that_changes_at_the_steps_end_is_recorded_before_the_next(job, unbroken):
    assert_exact(job(scripts.changes_state_late, faults=[fault("kill", 1, 9)]).run(), unbroken, ("killed", [1]))


@pytest.mark.parametrize(("size", "saved"), [(2**21, "rank 0 saved step 8"), (2**24 + 1, "an aborted collective")])
def test_a_large_buffer_that_a_collective_fills_is_never_saved_with_garbage(job, size, saved):
    run = job(partial(scripts.fills_a_bank, size), faults=[fault("kill", 1, 8)]).run()
    assert saved in run.said and all(value > 0 for value in run.results()["done", 0, "bank"])


@pytest.mark.long
def test_an_error_that_every_rank_handles_leaves_the_groups_usable(job, unbroken):
    run = job(scripts.prunes_and_goes_on).run()
    assert (run.results(), run.incidents, "aborted" in run.output) == (unbroken(run), [], False)


@pytest.mark.long
def test_a_preemption_stops_all_ranks_at_one_step(job, unbroken):
    run = job(scripts.fit_on_gpu, faults=[fault("preempt", 1, 8)]).run()
    assert run.status == 143
    assert_exact(run.run(), unbroken, ("preempted", []))


def test_a_failed_collective_raises_the_alarm_before_any_deadline(job):
    options = {"use": "callback", "launcher": "hosts", "hosts": [0, 1], "faults": [fault("kill", 1, 8)]}
    run = job(scripts.fit_on_gpu, **options).run()
    assert (run.verdicts, "rank 0 saved step 8" in run.said) == ([("unreachable", [1])], True)


@pytest.mark.long
def test_a_graphs_capture_is_left_alone(job, unbroken):
    assert_exact(job(scripts.captures_a_graph, use="callback").run(), unbroken)


@pytest.mark.parametrize(
    ("launcher", "given", "used"), [("python", None, "0"), ("torchrun", None, "0"), ("python", "1", "1")]
)
def test_nccls_error_handling_is_ours_unless_the_user_has_set_it(job, launcher, given, used):
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": given} if given else {}
    run = job(scripts.notes_nccls_settings, use="callback", launcher=launcher, env=env).run()
    before, during, after = (event["value"] for event in run.events("settings"))
    others = {} if given else {"RETHROW_CUDA_ERRORS": "0", "DUMP_ON_TIMEOUT": "0"}
    assert (during, after, "stays" in run.said) == ({"ASYNC_ERROR_HANDLING": used, **others}, before, bool(given))

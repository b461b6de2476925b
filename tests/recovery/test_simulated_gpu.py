"""The order of things on a GPU, on the strict stand-in of `harness/simulated_gpu.py`."""

import pytest
import torch

from tests.harness.job import fault

ON_GPU = """
import threading
import simulated_gpu as gpu
from sharded import fit_sharded
def once(action):
    return lambda trainer: first_time() and action()
def fit_on_gpu(*callbacks, kind="ddp", **arguments):
    arguments = {"callbacks": [gpu.OnDevice(), *callbacks], "max_epochs": 2, "limit_val_batches": 1, **arguments}
    fit(**arguments) if kind == "ddp" else fit_sharded(kind, **arguments)
"""
QUICK = {"train_step": 3}


def stuck(hook, rank, step=8):
    return f"At({hook!r}, once(gpu.stick), {rank}, {step})"


def assert_exact(run, unbroken, *verdicts):
    assert (run.verdicts, run.results(), run.batches_redone) == (list(verdicts), unbroken(run), 0)
    assert "not exactly" not in run.said and "after the abort" not in run.output


def test_a_kill_a_hang_and_an_error_lose_no_step(job, unbroken):
    faults = [fault("kill", 1, 3), fault("hang", 0, 8), fault("raise", 1, 10, "on_before_backward")]
    run = job(ON_GPU + "fit_on_gpu()", faults=faults, timeouts=QUICK).run()
    assert_exact(run, unbroken, ("killed", [1]), ("hang", [0]), ("exception", [1]))
    assert run.output.count("the communicator is aborted") == 3


@pytest.mark.parametrize("kind", ["fsdp2", "fsdp"])
def test_a_sharded_model_loses_no_step_while_its_ranks_live(job, unbroken, kind):
    faults = [fault("raise", 1, 3), fault("hang", 0, 8, "on_before_backward")]
    run = job(f"{ON_GPU}fit_on_gpu(kind={kind!r})", faults=faults, timeouts=QUICK).run()
    assert_exact(run, unbroken, ("exception", [1]), ("hang", [0]))
    assert run.output.count("the communicator is aborted") == 2


@pytest.mark.parametrize(("hook", "kind"), [("on_before_backward", "ddp"), ("on_train_batch_start", "fsdp2")])
def test_a_rank_whose_kernel_is_stuck_is_named_alone(job, unbroken, hook, kind):
    run = job(f"{ON_GPU}fit_on_gpu({stuck(hook, 0)}, kind={kind!r})", timeouts=QUICK).run()
    assert_exact(run, unbroken, ("hang", [0]))
    assert "a kernel on its device does not end" in run.said
    assert kind != "ddp" or "rank 1 saved step 8" in run.said


def test_so_is_one_whose_kernel_sticks_in_the_backward_pass(job, unbroken):
    script = """
def hook(trainer):
    trainer.lightning_module.net[4].weight.register_hook(lambda _: gpu.stick() if first_time() else None)
fit_on_gpu(At("on_train_batch_start", hook, 2, 8))
"""
    assert_exact(job(ON_GPU + script, ranks=3, timeouts=QUICK).run(), unbroken, ("hang", [2]))


def test_a_rank_whose_context_is_broken_speaks_and_leaves_the_save_to_a_peer(job, unbroken):
    run = job(ON_GPU + "fit_on_gpu(At('on_train_batch_start', once(gpu.break_context), 0, 8))").run()
    assert_exact(run, unbroken, ("exception", [0]))
    assert "device-side assert" in run.said and "rank 1 saved step 8" in run.said


PLAIN = """
class Plain(Toy):
    '''Reads nothing from the device.'''
    def training_step(self, batch, batch_idx):
        return self.net(batch[0]).square().mean()
    def on_train_epoch_end(self):
        pass
"""


@pytest.mark.parametrize(("ranks", "drains"), [(2, 1), (1, 0)])
def test_a_step_drains_the_device_once_and_without_peers_never(job, unbroken, ranks, drains):
    script = """
class Long(Plain):
    def train_dataloader(self):
        return DataLoader(Points(30), BATCH_SIZE)
count = At("on_train_batch_start", lambda _: record("drains", value=gpu.stream.drains))
fit_on_gpu(count, model_class=Long, max_epochs=1)
"""
    run = job(ON_GPU + PLAIN + script, use="callback", ranks=ranks).run()
    counts = [event["value"] for event in run.events("drains")]
    assert (run.results(), counts[29] - counts[19]) == (unbroken(run), 10 * drains)


@pytest.mark.parametrize("step", [9, 8], ids=["with the update queued", "in a probe"])
def test_a_lone_rank_reads_beside_its_stuck_kernel(job, unbroken, step):
    script = f"{ON_GPU}{PLAIN}fit_on_gpu({stuck('on_after_backward', 0, step)}, model_class=Plain)"
    run = job(script, use="callback", ranks=1, timeouts=QUICK).run()
    assert (run.verdicts, f"saved step {step}, so no step is lost" in run.said) == ([("hang", [0])], True)
    assert run.run().results() == unbroken(run) and "not exactly" not in run.said


def test_a_copy_that_the_update_overtakes_is_discarded_for_the_next_step(job, unbroken):
    script = """
released = threading.Event()
def release(trainer):  # in the middle of the save
    if trainer.global_step == 10 and not released.is_set():
        released.set()
        gpu.stream.wait()
stick = At("on_after_backward", once(lambda: gpu.stick(released)), step=9)
fit_on_gpu(stick, At("on_save_checkpoint", release), model_class=Plain)
"""
    run = job(ON_GPU + PLAIN + script, use="callback", ranks=1, timeouts=QUICK).run()
    assert [torch.load(path)["global_step"] for path in run.checkpoints] == [10]
    assert run.run().results() == unbroken(run)


def test_a_read_that_the_stuck_device_blocks_is_given_up(job, unbroken):
    """Here the training thread blocks in a copy of its own, which holds up ours."""
    script = f"{ON_GPU}fit_on_gpu({stuck('on_train_batch_start', 0)})"
    run = job(script, use="callback", ranks=1, timeouts=QUICK, stall=2).run()
    assert "saving failed (rank 0 made no progress with it for 2 s); the run has no checkpoint" in run.said
    assert run.run().results() == unbroken(run)


def test_a_late_step_is_saved_beside_the_collective_that_waits_for_it(job, unbroken):
    script = """
from sharded import Sharded
class Long(Sharded):
    def train_dataloader(self):
        return DataLoader(Points(13), BATCH_SIZE)
late = At("on_train_batch_start", lambda _: wait_until_saved(12), 1, 12)
fit_on_gpu(late, max_epochs=1, model_class=Long, kind="fsdp2")
"""
    run = job(ON_GPU + script, timeouts={"train_step": 8}).run()
    assert_exact(run, unbroken)
    assert "saved step 12 as a precaution" in run.said and "aborted" not in run.output


def test_no_hook_sees_what_an_aborted_collective_leaves(job, unbroken):
    script = """
def read(trainer):
    mean = trainer.strategy.reduce(trainer.lightning_module.net[0].weight.sum()).item()
    record("mean", value=str(mean))
fit_on_gpu(At("on_before_backward", read))
"""
    run = job(ON_GPU + script, faults=[fault("kill", 1, 8)]).run()
    assert_exact(run, unbroken, ("killed", [1]))
    assert "nan" not in [event["value"] for event in run.events("mean")]


def test_state_that_changes_at_the_steps_end_is_recorded_before_the_next(job, unbroken):
    script = """
class Late(Toy):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        super().on_train_batch_end(outputs, batch, batch_idx)
        self.losses.update(torch.rand(()) * outputs["loss"])
fit_on_gpu(model_class=Late)
"""
    assert_exact(job(ON_GPU + script, faults=[fault("kill", 1, 9)]).run(), unbroken, ("killed", [1]))


@pytest.mark.parametrize(("size", "saved"), [(2**21, "rank 0 saved step 8"), (2**24 + 1, "an aborted collective")])
def test_a_large_buffer_that_a_collective_fills_is_never_saved_with_garbage(job, size, saved):
    script = f"""
class Bank(Toy):
    def __init__(self, width=16, lr=0.01):
        super().__init__()
        self.register_buffer("bank", torch.zeros({size}))
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.bank[batch_idx] += self.trainer.strategy.reduce(loss.detach().clone())
        return loss
    def on_train_end(self):
        record("done", "bank", self.bank[:6].tolist())
fit_on_gpu(model_class=Bank, ddp={{"buffer_sync": "never"}}, limit_val_batches=0)
"""
    run = job(ON_GPU + script, faults=[fault("kill", 1, 8)]).run()
    assert saved in run.said and all(value > 0 for value in run.results()["done", 0, "bank"])


def test_an_error_that_every_rank_handles_leaves_the_groups_usable(job, unbroken):
    script = """
def prune(trainer):
    raise KeyError("pruned")
try:
    fit_on_gpu(At("on_after_backward", prune, step=3))
except KeyError:
    fit_on_gpu()
"""
    run = job(ON_GPU + script).run()
    assert (run.results(), run.incidents, "aborted" in run.output) == (unbroken(run), [], False)


def test_a_preemption_stops_all_ranks_at_one_step(job, unbroken):
    run = job(ON_GPU + "fit_on_gpu()", faults=[fault("preempt", 1, 8)]).run()
    assert run.status == 143
    assert_exact(run.run(), unbroken, ("preempted", []))


def test_a_failed_collective_raises_the_alarm_before_any_deadline(job):
    options = {"use": "callback", "launcher": "hosts", "hosts": [0, 1], "faults": [fault("kill", 1, 8)]}
    run = job(ON_GPU + "fit_on_gpu()", **options).run()
    assert (run.verdicts, "rank 0 saved step 8" in run.said) == ([("unreachable", [1])], True)


def test_a_graphs_capture_is_left_alone(job, unbroken):
    script = """
class Capturing(Plain):
    def __init__(self, width=16, lr=0.01):
        super().__init__()
        self.automatic_optimization = False
    def training_step(self, batch, batch_idx):
        graph, optimizer = gpu.CUDAGraph(), self.optimizers()
        if self.global_step == 4:
            graph.capture_begin()
            time.sleep(1)  # the watchdog looks ten times
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        optimizer.step()
        graph.capture_end()
fit_on_gpu(model_class=Capturing)
"""
    assert_exact(job(ON_GPU + PLAIN + script, use="callback").run(), unbroken)


@pytest.mark.parametrize(
    ("launcher", "given", "used"), [("python", None, "0"), ("torchrun", None, "0"), ("python", "1", "1")]
)
def test_nccls_error_handling_is_ours_unless_the_user_has_set_it(job, launcher, given, used):
    script = """
def note(when):
    record("settings", when, {name[11:]: value for name, value in os.environ.items() if "TORCH_NCCL_" in name})
note("before"), fit_on_gpu(At("on_fit_start", lambda _: note("during")), max_steps=1), note("after")
"""
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": given} if given else {}
    run = job(ON_GPU + script, use="callback", launcher=launcher, env=env).run()
    before, during, after = (event["value"] for event in run.events("settings"))
    others = {} if given else {"RETHROW_CUDA_ERRORS": "0", "DUMP_ON_TIMEOUT": "0"}
    assert (during, after, "stays" in run.said) == ({"ASYNC_ERROR_HANDLING": used, **others}, before, bool(given))

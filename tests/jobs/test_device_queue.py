"""The order of things on a GPU, played on a CPU by a queue that runs the optimizer's updates behind the host."""

import pytest
import torch

from tests.harness.job import fault

LAGGING = """
import queue, threading
from lightning_resilience import plain
from lightning_resilience.checkpoint import device_queue
class Mark(threading.Event):
    query = threading.Event.is_set
    def synchronize(self):
        record("wait", "blocking" if not self.is_set() else "idle")
        self.wait()
class Lagging(device_queue.DeviceQueue):
    runs_behind, broken, work = True, False, queue.Queue()
    def run(self):
        while True:
            self.work.get()()
            self.work.task_done()
    def mark(self):
        self.work.put((event := Mark()).set)
        return event
    def is_busy(self):
        return self.work.unfinished_tasks > 0
    def is_broken(self):
        return self.broken
device = Lagging()
threading.Thread(target=device.run, daemon=True).start()
device_queue.queue_of = lambda _: device
plain.Staging.takes = lambda self, tensor: tensor.dtype != torch.uint8
class Queued(torch.optim.Optimizer):
    '''Counts its steps on the host, as Adam does.'''
    def step(self, closure):
        closure()
        for weight in self.param_groups[0]["params"]:
            count = self.state[weight].setdefault("step", torch.zeros(())).add_(1).item()
            device.work.put(lambda w=weight.data, g=weight.grad, n=count: w.sub_(g, alpha=0.1 / n))
        if SETTINGS["use"] == "stock":
            device.work.join()
class Model(Toy):
    def configure_optimizers(self):
        return Queued(self.parameters(), {"lr": 0.1})
def stick(until):
    '''A collective that the device waits in, while the host queues the update behind it.'''
    return At("on_after_backward", lambda _: first_time(RANK) and device.work.put(until), step=8)
"""


def test_a_step_waits_for_the_device_once_and_results_are_unchanged(job, unbroken):
    run = job(LAGGING + "fit(Model, max_epochs=6, limit_val_batches=0)", use="callback", ranks=1).run()
    assert run.results() == unbroken(run)
    # Also at each epoch's start, and at the doubling intervals at which the weights are probed.
    assert len(run.events("wait")) <= 36 + 6 + 7


def test_weights_whose_update_is_queued_but_stuck_are_saved_as_the_step_before(job, unbroken):
    run = job(LAGGING + "fit(Model, callbacks=[stick(threading.Event().wait)])", timeouts={"train_step": 3}).run()
    assert (run.results(), run.incidents[0]["kind"]) == (unbroken(run), "hang")
    assert "saved step 8" in run.said and "not exactly" not in run.said


def test_a_copy_that_the_update_overtakes_is_discarded_for_the_next_step(job, unbroken):
    script = """
released = threading.Event()
def release(trainer):  # in the middle of the save
    if trainer.global_step == 9 and not released.is_set():
        released.set()
        device.work.join()
fit(Model, callbacks=[stick(released.wait), At("on_save_checkpoint", release)])
"""
    run = job(LAGGING + script, use="callback", ranks=1, timeouts={"train_step": 3}).run()
    assert [torch.load(path)["global_step"] for path in run.checkpoints][-1] == 9
    assert not list(run.folder.glob("**/step-00000008-24.ckpt"))
    assert run.run().results() == unbroken(run)


def test_a_rank_whose_device_is_broken_leaves_the_save_to_a_peer(job, unbroken):
    script = (
        "fit(Model, callbacks=[At('on_train_batch_start', lambda _: setattr(device, 'broken', first_time()), 0, 8)])"
    )
    run = job(LAGGING + script, faults=[fault("raise", 0, 8)]).run()
    assert run.results() == unbroken(run) and "rank 1 saved step 8" in run.said


@pytest.mark.parametrize(
    ("launcher", "given", "used"), [("python", None, "0"), ("torchrun", None, "0"), ("python", "1", "1")]
)
def test_nccls_error_handling_is_ours_unless_the_user_has_set_it(job, launcher, given, used):
    script = """
        from lightning_resilience.watch.nccl import leave_errors_to_us
        leave_errors_to_us(speaks=True)
        record("setting", value=os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"])
    """
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": given} if given else {}
    run = job(script, use="stock", ranks=1, launcher=launcher, env=env).run()
    assert (run.events("setting")[0]["value"], "stays" in run.said) == (used, bool(given))

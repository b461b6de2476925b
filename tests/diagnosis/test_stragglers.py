import socket

import pytest

SLOW = """
class Slow(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: (pause("compute"), gradient)[1])
def pause(where):
    time.sleep(0.12 * (RANK == 1 and where == WHERE))
class Model(Toy):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        pause("loading data" * self.training)
        return batch
    def training_step(self, batch, batch_idx):
        self.log("synced", 1.0, sync_dist=True)
        return Slow.apply(self.loss(batch))
fit(Model)
"""


@pytest.mark.parametrize("where", ["loading data", "compute"])
def test_a_steadily_slow_rank_gets_one_warning_with_where_its_time_goes(job, where):
    run = job(f"WHERE = {where!r}{SLOW}", use="callback").run()
    (warning,) = run.said.splitlines()
    assert (run.status, run.incidents) == (0, [])
    assert f"rank 1 ({socket.gethostname()}) is steadily slower" in warning and f"goes to {where}," in warning

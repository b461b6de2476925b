"""Healthy jobs: none is restarted on a busy machine, and a long one does not grow."""

import subprocess
import sys

from tests.harness.job import Job

UNEVEN = """
pace = random.Random({seed} * 10 + RANK)
def dawdle(trainer):
    time.sleep(pace.choice([0, 0, 0, 0.02, 0.1, 0.5]) * pace.random())
fit(callbacks=[At(hook, dawdle) for hook in ("on_train_batch_start", "on_before_backward", "on_validation_batch_end")],
    max_epochs=5)
"""
LONG = """
import ctypes, gc, psutil
class Heap(ctypes.Structure):
    _fields_ = [("others", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("rest", ctypes.c_size_t * 2)]
heap = ctypes.CDLL(None).mallinfo2
heap.restype = Heap
from lightning_resilience.launch import launcher
from lightning_resilience.comm.store import connect
class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
    def training_step(self, batch):
        self.log("loss", loss := self.net(batch).square().mean(), on_epoch=True)
        return loss
    def validation_step(self, batch):
        self.log("val_loss", self.net(batch).mean(), sync_dist=True)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)
    def on_train_batch_end(self, *_):
        if (self.global_step + 50) % ({steps} // 10) == 0:  # between two saves
            job = [agent := psutil.Process().parent().parent(), *agent.children(recursive=True)]
            files = [path for name in ("resilience", "scratch") for path in (FOLDER / name).rglob("*")]
            gc.collect()
            record("usage", self.global_step, {{
                "heap (kB)": heap().in_use // 1024,
                "Python's blocks": sys.getallocatedblocks(),
                "memory (MB)": round(sum(process.memory_info().rss for process in job) / 2**20),
                "threads": sum(process.num_threads() for process in job),
                "descriptors": sum(process.num_fds() for process in job),
                "store keys": connect(*launcher.agent.store_address).num_keys(),
                "files": len(files),
            }})
loaders = DataLoader(torch.randn(800, 8), 2), DataLoader(torch.randn(8, 8), 2)
make_trainer(max_epochs=-1, max_steps={steps}, ddp={{"buffer_sync": "auto"}}, callback={{"every_n_train_steps": 250}}
    ).fit(Plain(), *loaders)
"""
# Resident memory moves in the allocators' own large steps. A leak shows in what rank 0 has in use, far more finely.
_SLACK = {"memory (MB)": 16, "heap (kB)": 256, "Python's blocks": 2000}


def restarts_under_load(server, folder, runs):
    """With default deadlines, beside two busy processes."""
    load = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        jobs = [
            Job(
                server, folder / f"healthy-{seed}", UNEVEN.format(seed=seed), ranks=2 + seed % 3, timed_saves=True
            ).run()
            for seed in range(runs)
        ]
    finally:
        for process in load:
            process.kill()
            process.wait()
    return sum(job.status != 0 or job.attempts > 1 or bool(job.incidents) for job in jobs)


def usage_over(server, folder, steps):
    """What the whole job uses after each tenth of the steps."""
    job = Job(server, folder / "long", LONG.format(steps=steps), timed_saves=True).start()
    assert job.process.wait() == 0, job.output
    return {event["at"]: event["value"] for event in job.wait().events("usage")}


def growth(usage):
    """By the least of the first and of the last samples, since a save that is under way adds a little."""
    samples = list(usage.values())
    early, late = samples[1:4], samples[-3:]
    changes = {name: min(s[name] for s in late) - min(s[name] for s in early) for name in samples[0]}
    return {name: change for name, change in changes.items() if change > _SLACK.get(name, 0)}

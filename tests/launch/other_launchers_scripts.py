"""The training scripts of `test_other_launchers.py`."""

import sys
import time
from contextlib import suppress
from datetime import timedelta

import torch
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook

from tests.harness.toy import FOLDER, RANK, At, fit, gate, pl, record


def picks_a_new_folder():
    fit(default_root_dir=FOLDER / f"run-{time.time_ns()}")


def waits_before_fit():
    if RANK:
        gate()
    fit()


def sets_nccls_signal():
    def look(trainer):
        store = torch.distributed.distributed_c10d._get_default_store()._underlying_non_prefix_store
        record("found", value=store.check(["exception_dump"]))
        trainer.strategy.barrier()
        store.set("exception_dump", "0000")

    fit(callbacks=[At("on_fit_start", look)])


def logs_natively():
    def log_natively(when):
        print(f"<{when}>", file=sys.stderr, flush=True)
        with suppress(RuntimeError):  # a connection that times out is logged from C++, with its frames
            torch.distributed.TCPStore("127.0.0.1", 1, timeout=timedelta(seconds=0.05))
        print(f"</{when}>", file=sys.stderr, flush=True)

    with suppress(RuntimeError):
        fit(callbacks=[At("on_save_checkpoint", lambda _: log_natively("saving"), step=3)])
    fit(max_steps=1)
    log_natively("later")


def forks_its_ranks():
    fit(ddp={"start_method": "fork"})


def post_local_sgd():
    state = PostLocalSGDState(None, None, start_localSGD_iter=2)
    fit(ddp={"ddp_comm_state": state, "ddp_comm_hook": post_localSGD_hook, "model_averaging_period": 4})


def unwrapped():
    class Unwrapped(pl.strategies.DDPStrategy):
        def configure_ddp(self):
            pass

    fit(strategy=Unwrapped())


def saves_in_its_own_way():
    class Sharded(pl.strategies.DDPStrategy):
        def save_checkpoint(self, *args, **kwargs):
            raise NotImplementedError

    fit(strategy=Sharded())

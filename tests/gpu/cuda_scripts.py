"""The training scripts of `test_cuda.py`."""

import time

import torch

from examples.gpus import place_ranks
from tests.harness.sharded import fit_sharded
from tests.harness.toy import SETTINGS, At, first_time, fit, record


def fit_on_gpu(kind="ddp", **arguments):
    arguments |= place_ranks(SETTINGS["ranks"])
    fit(**arguments) if kind == "ddp" else fit_sharded(kind, **arguments)


def does_once(action, hook="on_train_batch_start"):
    """On rank 0, at step 9."""
    fit_on_gpu(callbacks=[At(hook, lambda _: first_time() and action(), rank=0, step=9)])


def stick():
    torch.cuda._sleep(10**12)


def break_context():
    torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].item()


def exhaust_memory():
    torch.empty(2**42, device="cuda")


def capture():
    values = torch.ones(4, device="cuda") * 2
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        time.sleep(1)  # the watchdog looks ten times
        values * 2
    record("captured")

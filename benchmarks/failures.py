"""Measures how soon each kind of failure is named and trained past, and what a healthy step costs.

Every job is a real `python` process on two CPU ranks. Run it on an otherwise idle machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DEADLINE = 3.0
FAULTS = ("kill", "segfault", "raise", "hang", "freeze", "hold_gil")
HANGS = ("hang", "freeze", "hold_gil")


def train(out, strategy, faults, steps):
    import lightning.pytorch as pl
    import torch
    from torch import nn

    from lightning_resilience import ResilientDDP, Timeouts
    from lightning_resilience.testing import FaultInjector

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 4))

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def on_train_batch_end(self, *_):
            with open(out / f"steps-{self.global_rank}", "a") as log:
                print(self.global_step, time.time(), file=log)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    pl.Trainer(
        strategy=ResilientDDP(timeouts=Timeouts(train_step=DEADLINE)) if strategy == "resilient" else "ddp",
        callbacks=[FaultInjector(fault, rank=rank, step=step) for fault, rank, step in faults],
        accelerator="cpu",
        devices=2,
        max_epochs=1,
        default_root_dir=out,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Model(), torch.utils.data.DataLoader(torch.randn(32 * steps, 16), batch_size=16))


def run(strategy, faults, steps):
    """When each rank finished each step, and the incidents in order."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, __file__, "--train", json.dumps([out, strategy, faults, steps])]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        logs = (Path(out, f"steps-{rank}").read_text().splitlines() for rank in (0, 1))
        finished = [{int(step): float(when) for step, when in map(str.split, lines)} for lines in logs]
        return finished, [json.loads(path.read_text()) for path in sorted(Path(out).glob("**/incidents/*.json"))]


def failures(repeats):
    print("| Failure | Named after (median, worst) | Next step finished after (median, worst) |\n|---|---|---|")
    for fault in FAULTS:
        faults = [(fault, index % 2, 20 * (index + 1)) for index in range(repeats)]
        finished, incidents = run("resilient", faults, 20 * (repeats + 1))
        assert [incident["culprit_ranks"] for incident in incidents] == [[rank] for _, rank, _ in faults]
        starts = [finished[rank][step] + (DEADLINE if fault in HANGS else 0) for _, rank, step in faults]
        named = [incident["time"] - start for incident, start in zip(incidents, starts, strict=True)]
        again = [finished[rank][step + 1] - start for (_, rank, step), start in zip(faults, starts, strict=True)]
        print(
            f"| `{fault}` |", *(f"{statistics.median(s):.2f} s, {max(s):.2f} s |" for s in (named, again)), flush=True
        )


def step_cost(repeats):
    def step_seconds(strategy):
        (finished, _), _ = run(strategy, [], 1050)
        return (finished[1050] - finished[50]) / 1000

    pairs = [(step_seconds("resilient"), step_seconds("stock")) for _ in range(repeats)]
    ratios = [ours / stock for ours, stock in pairs]
    print(
        f"\nA step takes {statistics.median(ratios):.2f} x stock DDP's ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"which is {1000 * statistics.median(stock for _, stock in pairs):.1f} ms."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=6)
    parser.add_argument("--train", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(Path(args.train[0]), *args.train[1:])
    else:
        failures(args.repeats)
        step_cost(args.repeats)

"""The time per step, the recovery from a kill, and goodput, beside stock Lightning and nvidia-resiliency-ext."""

import itertools
import os
import signal
import statistics
import time

from matplotlib.figure import Figure
from runs import HERE, spread, started

NAMES = {"ours": "ResilientDDP", "torchrun": "Stock, torchrun", "ft_launcher": "nvidia-resiliency-ext"}
ROUNDS, KILLS, PERIOD = 5, 4, 30
#: The peers save this often, which is every few seconds here. Ours keeps its defaults.
SAVE_EVERY = 500


def step_seconds(contender):
    with started(contender, steps=1550) as run:
        steps = run.finish().steps()
    return (steps[-1].time - steps[49].time) / 1500


def step_times():
    rounds = [{name: step_seconds(name) for name in ("ours", "stock", "ft_launcher")} for _ in range(ROUNDS)]
    print(f"Stock DDP's step takes {spread([1000 * each['stock'] for each in rounds], '.1f')} ms. Against that:")
    for name in ("ours", "ft_launcher"):
        print(f"  {NAMES[name]}: {spread([each[name] / each['stock'] for each in rounds])}", flush=True)


def under_fire(contender):
    """Rank 0's steps and the times of the kills, from the first step on. The ranks are killed in turn."""
    with started(contender, steps=-1, save_every=SAVE_EVERY) as run:
        began, kills = run.wait_until(run.steps)[0].time, []
        for index in range(KILLS):
            time.sleep(began + PERIOD * (index + 0.5) - 0.5 - time.time())
            pid = run.steps(index % 2)[-1].pid
            time.sleep(0.5)
            kills.append(time.time() - began)
            os.kill(pid, signal.SIGKILL)
        time.sleep(began + PERIOD * KILLS - time.time())
        return [step._replace(time=step.time - began) for step in run.steps()], kills


def figures(steps, kills):
    """Goodput is the share of the time that went into steps that were kept."""
    pairs = list(itertools.pairwise(steps))
    restarts = [(before, after) for before, after in pairs if before.pid != after.pid]
    recoveries = [after.time - kill for (_, after), kill in zip(restarts, kills, strict=True)]
    redone = sum(max(before.number - after.number + 1, 0) for before, after in restarts)
    kept = {after.number: (after.time - before.time) * (before.pid == after.pid) for before, after in pairs}
    return recoveries, redone, sum(kept.values()) / steps[-1].time


def failures():
    runs = {name: under_fire(name) for name in NAMES}
    results = {name: figures(*run) for name, run in runs.items()}
    print("\n| | From a kill to the next step, in seconds | Against ours | Steps trained again | Goodput |")
    print("|---|---|---|---|---|")
    for name, (recoveries, redone, goodput) in results.items():
        ratio = statistics.median(recoveries) / statistics.median(results["ours"][0])
        print(f"| {NAMES[name]} | {spread(recoveries)} | {ratio:.0f} x | {redone} | {goodput:.1%} |")
    figure = Figure((7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, (steps, _) in runs.items():
        axes.plot([step.time for step in steps], [step.number for step in steps], label=NAMES[name])
    axes.vlines(runs["ours"][1], 0, 1, "0.7", ":", label="A rank is killed", transform=axes.get_xaxis_transform())
    axes.set(xlabel="Seconds", ylabel="Step")
    axes.legend(frameon=False)
    figure.savefig(HERE.parent / "docs/goodput.png", dpi=110)


if __name__ == "__main__":
    step_times()
    failures()

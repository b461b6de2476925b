"""Trains `digits.py` twice, unbroken with stock DDP and through two failures with ResilientDDP, and compares."""

import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import torch


def train(title, out, flag):
    print(f"\n== {title}", flush=True)
    command = [sys.executable, Path(__file__).with_name("digits.py"), "--out", out, flag]
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        for line in job.stdout:
            lines.append(line)
            if line.startswith(("[resilience]", "epoch")):
                print(line, end="", flush=True)
    if job.returncode:
        sys.exit(f"{''.join(lines)}\nThe run failed with status {job.returncode}.")
    return torch.load(out / "weights.pt")


def main():
    device = torch.cuda.get_device_name() if torch.cuda.device_count() else "the CPU"
    print(f"Python {platform.python_version()} and torch {torch.__version__}, on {device}")
    with tempfile.TemporaryDirectory() as folder:
        unbroken = train("Stock DDP on 2 ranks, with no failure", Path(folder, "stock"), "--stock")
        recovered = train("ResilientDDP on 2 ranks, with a kill and a hang", Path(folder, "resilient"), "--faults")
    different = [name for name, tensor in unbroken.items() if not torch.equal(tensor, recovered[name])]
    if different:
        sys.exit(f"\nThese differ: {', '.join(different)}")
    print(f"\nAll {len(unbroken)} weight and buffer tensors are equal, bit for bit.")


if __name__ == "__main__":
    main()

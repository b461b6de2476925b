"""Each rank's initial seed. A job that resumes an earlier one needs that one's, or its random splits would differ."""

import json
import secrets
from contextlib import suppress
from pathlib import Path

from lightning_resilience._util.files import write_bytes
from lightning_resilience.runs.rehearsal import RehearsalPlan


def recall(path: str | None, ranks: int) -> list[int]:
    kept = list(range(ranks)) if RehearsalPlan.current() else []  # its two runs must draw alike
    if path:
        with suppress(OSError, ValueError):
            kept = json.loads(Path(path).read_bytes())
    return (kept + [secrets.randbits(32) for _ in range(ranks)])[:ranks]


def keep(path: str | None, seeds: list[int]) -> None:
    if path:
        with suppress(OSError):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            write_bytes(Path(path), json.dumps(seeds).encode(), durable=True)


def forget(path: str | None) -> None:
    if path:
        with suppress(OSError):
            Path(path).unlink()

"""A run's folder, read as plain data."""

import json
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from lightning_resilience.diagnosis.incident import IncidentJson, read_incidents
from lightning_resilience.runs.goodput import Attempt, Figures, figures
from lightning_resilience.runs.names import checkpoints_among
from lightning_resilience.runs.status_file import CallStatus, RankStatus

_FORMAT = 1
# A live job has reported within this many of its intervals.
_LIVE_INTERVALS = 10


class InputError(Exception):
    """Printed without a traceback."""


class RunSummary(Figures):
    """What `--json` prints."""

    run: str
    state: str
    time: float
    ranks: list[RankStatus]
    deadlines: dict[str, float]
    checkpoint: dict[str, Any] | None
    attempts: list[dict[str, Any]]
    calls: list[CallStatus]
    incidents: list[IncidentJson]


def find_run(path: Path) -> Path | None:
    """The folder itself, or the run that was last active among those in it or in its `resilience` folder."""
    if (path / "run.json").is_file():
        return path
    runs = [found.parent for pattern in ("*/run.json", "resilience/*/run.json") for found in path.glob(pattern)]
    return max(runs, key=lambda run: max(entry.stat().st_mtime for entry in run.iterdir()), default=None)


def read_run(path: Path) -> RunSummary:
    if (folder := find_run(path)) is None:
        raise InputError(f"{path} is not a run's folder: it has no run.json, and neither has any folder in it.")
    try:
        record = json.loads((folder / "run.json").read_bytes())
        found, attempts = record["format"], record.get("attempts", [])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / 'run.json'} is damaged: {error}") from None
    if found != _FORMAT:
        raise InputError(f"{folder} has format {found}, and this release reads format {_FORMAT}. Upgrade the package.")
    calls = _read_calls(folder)
    incidents = [asdict(incident) for incident in read_incidents(folder)]
    last, now = calls[-1] if calls else {}, time.time()
    is_live = bool(last) and not last["ended"] and now - last["time"] < _LIVE_INTERVALS * last["interval"]
    is_live = is_live and not (incidents and incidents[-1]["time"] > last["time"])
    newest = max(checkpoints_among(found.name for found in folder.glob("checkpoints/*.ckpt")), default=None)
    until = record.get("ended") or max([0.0, last.get("time", 0.0), *(found["time"] for found in incidents)])
    summary = {
        "run": str(folder),
        "state": "running" if is_live else "finished" if record.get("finished") else "stopped",
        "time": now,
        "ranks": last.get("ranks", []),
        "deadlines": last.get("deadlines", {}),
        "checkpoint": newest and {"step": newest.step, "path": str(folder / "checkpoints" / newest.name)},
        **figures([Attempt(**fields) for fields in attempts], until),
        "attempts": attempts,
        "calls": calls,
        "incidents": incidents,
    }
    return cast(RunSummary, summary)


def _read_calls(folder: Path) -> list[dict[str, Any]]:
    calls = []
    for path in sorted(folder.glob("calls/*.json")):
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (call := json.loads(path.read_bytes()))["format"] == _FORMAT:
                calls.append(call)
    return calls


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= (2 * size if size > 1 else 1):
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1000:.3g} ms"


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))

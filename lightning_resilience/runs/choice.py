"""Picks the folder of a call's run: an unfinished one, a finished one whose script was cut short, or a new one."""

import itertools
import os
from contextlib import suppress

from lightning_resilience._util.console import say
from lightning_resilience.runs.identity import Identity
from lightning_resilience.runs.run_folder import RunFolder
from lightning_resilience.runs.storage import Root, check_url

# A file that a run has written may be this much younger than the run's last sign of life.
_LAST_WRITES = 15.0


def open_run(root: Root, identity: Identity, skip_key: str, start: str | None, job: int, *, resume: bool) -> RunFolder:
    """`start` is the `ckpt_path`, and `job` the process that lasts as long as the job."""
    if root.url:
        check_url(root.url)
    root.path.mkdir(parents=True, exist_ok=True)
    name = _name_to_resume(root, identity, start) if resume else identity.name
    taken = RunFolder.all_named(root, name)
    for folder in taken.values() if resume else ():
        if (record := folder.stored_record())["finished"]:
            if folder.record()["skippable"] == skip_key and folder.has_progress() and folder.acquire(job):
                return folder
            break
        if not (identity.is_first or record["particulars"] in (None, identity.particulars)):
            continue
        if not folder.acquire(job):
            say(f"a live job has the run in {folder.url or folder.path}, so this one starts another.")
            continue
        if not folder.stored_record()["finished"]:
            return folder
        folder.close()  # its job has finished it meanwhile
        break
    for number in itertools.count(max(taken, default=0) + 1):
        with suppress(FileExistsError):
            (folder := RunFolder.numbered(root, name, number)).path.mkdir(exist_ok=root.url is not None)
            if folder.acquire(job):
                break
    folder.update(upload=True, particulars=identity.particulars)
    return folder


def _name_to_resume(root: Root, identity: Identity, start: str | None) -> str:
    def unfinished(name: str) -> RunFolder | None:
        latest = next(iter(RunFolder.all_named(root, name).values()), None)
        return latest if latest and not latest.stored_record()["finished"] else None

    if identity.name == identity.earlier_name == identity.name_without_start or unfinished(identity.name):
        return identity.name
    if (earlier := unfinished(identity.earlier_name)) and earlier.stored_record()["particulars"] is None:
        return identity.earlier_name
    if start and (plain := unfinished(identity.name_without_start)) and plain.has_progress():
        if _has_written(plain, start):  # the script passes its `last.ckpt` once that exists
            return identity.name_without_start
        say(f"ckpt_path={start!r} wins over the unfinished run in {plain.path}, since that run has not written it.")
    return identity.name


def _has_written(folder: RunFolder, file: str) -> bool:
    with suppress(OSError, IndexError):
        alive = max(path.stat().st_mtime for path in folder.path.glob("*/*"))
        return bool(folder.record()["attempts"][0].began - 1 <= os.stat(file).st_mtime <= alive + _LAST_WRITES)
    return False

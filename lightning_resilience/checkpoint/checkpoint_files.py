"""A run's checkpoints: written locally, then made durable, uploaded and thinned out."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from lightning_resilience.checkpoint import archive
from lightning_resilience.checkpoint.archive import Checkpoint
from lightning_resilience.checkpoint.storage import Storage, retried
from lightning_resilience.console import say
from lightning_resilience.files import PARTIAL_SUFFIX, write_whole
from lightning_resilience.redaction import redact

_DAMAGED_SUFFIX = ".damaged"


class CheckpointFiles:
    def __init__(self, folder: Path, remote: Storage | None) -> None:
        self._folder, self._remote = folder, remote

    def path_of(self, checkpoint: Checkpoint) -> Path:
        return self._folder / checkpoint.name

    def shown(self, checkpoint: Checkpoint) -> str:
        return redact(f"{self._remote.url}/{checkpoint.name}") if self._remote else str(self.path_of(checkpoint))

    def local(self) -> list[Checkpoint]:
        """Oldest first."""
        return archive.checkpoints_among(path.name for path in self._folder.glob("*.ckpt"))

    def _uploaded(self) -> list[Checkpoint]:
        return archive.checkpoints_among(self._remote.names()) if self._remote else []

    def newest(self) -> Checkpoint | None:
        """Of those on this host, which include the one that the attempt began from."""
        return max(self.local(), default=None)

    def newest_step(self) -> int | None:
        newest = self.newest()
        return None if newest is None else newest.step

    def newest_whole(self, *, needs_remote: bool) -> Checkpoint | None:
        """Checked, and on this host. Damaged ones are set aside, unless that would leave none."""
        try:
            uploaded = self._uploaded()
        except OSError as error:
            if needs_remote or not self.local():
                raise
            say(f"going by this host's checkpoints, since the storage does not answer: {error}")
            uploaded = []
        damaged: dict[Checkpoint, str] = {}
        for checkpoint in sorted({*self.local(), *uploaded}, reverse=True):
            with suppress(FileNotFoundError):  # another host has set it aside
                if (damage := self._fetch_and_check(checkpoint, checkpoint in uploaded)) is None:
                    self._set_aside(damaged)
                    return checkpoint
                damaged[checkpoint] = damage
        if damaged:
            newest, damage = next(iter(damaged.items()))
            raise ValueError(
                f"The run's checkpoint {self.shown(newest)} can't be loaded: {damage}, and no older one is whole. "
                "Restore it, or start afresh with ResilienceCallback(resume=False)."
            )
        return None

    def _fetch_and_check(self, checkpoint: Checkpoint, is_uploaded: bool) -> str | None:
        path = self.path_of(checkpoint)
        if self._remote and is_uploaded:
            if path.exists() and archive.damage_in(path) is None:
                return None
            self._remote.download(checkpoint.name, path)
        return retried(lambda: archive.damage_in(path))

    def _set_aside(self, damaged: dict[Checkpoint, str]) -> None:
        """Or it would count as the newest, and keep that step from being saved again."""
        for checkpoint, damage in damaged.items():
            with suppress(FileNotFoundError):
                (path := self.path_of(checkpoint)).rename(f"{path}{_DAMAGED_SUFFIX}")
                say(f"skipping {self.shown(checkpoint)}, since {damage}. It is kept as *{_DAMAGED_SUFFIX}.")
            if self._remote:
                self._remote.rename(checkpoint.name, _DAMAGED_SUFFIX)

    def add(self, checkpoint: Checkpoint, write: Callable[[BinaryIO], None]) -> None:
        """Does not wait for the disk: `secure` does, before any older checkpoint goes."""

        def attempt() -> None:
            self._folder.mkdir(parents=True, exist_ok=True)
            with write_whole(self.path_of(checkpoint), durable=False) as file:
                write(file)

        retried(attempt)

    def secure(self) -> None:
        local = self.local()
        if not local:
            return
        for path in (self.path_of(local[-1]), self._folder):
            with suppress(FileNotFoundError):  # another save has overtaken this one
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
        for checkpoint in archive.expendable(local):
            self.path_of(checkpoint).unlink(missing_ok=True)
        if self._remote:
            uploaded = self._uploaded()
            for checkpoint in {local[-1], max((found for found in local if found.finite), default=local[-1])}:
                if checkpoint not in uploaded:
                    self._remote.upload(self.path_of(checkpoint), checkpoint.name)
            for checkpoint in archive.expendable(self._uploaded()):
                self._remote.remove(checkpoint.name)

    def remove_partial(self) -> None:
        """What saves that were killed have left."""
        for partial in self._folder.glob(f".step-*{PARTIAL_SUFFIX}"):
            partial.unlink(missing_ok=True)

    def remove_local(self) -> None:
        for checkpoint in self.local():
            self.path_of(checkpoint).unlink(missing_ok=True)

    def remove_uploaded(self) -> None:
        for checkpoint in self._uploaded():
            assert self._remote is not None
            self._remote.remove(checkpoint.name)

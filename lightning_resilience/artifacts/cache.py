"""Where downloads are kept. Everything in it appears by one rename, so no lock is needed for it to be correct."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from lightning_resilience._util.files import cache_root, write_whole
from lightning_resilience.artifacts.request import Request

#: The folder for this layout. A release with another layout uses another.
LAYOUT = "v1"


def _key(request: Request, entries: Path) -> str:
    if request.sha256:  # so a URL that is signed anew each time still finds its file
        return f"sha256-{request.sha256}"
    options = request.storage_options
    endpoint = options.get("endpoint_url") or options.get("client_kwargs", {}).get("endpoint_url")
    facts = json.dumps([request.url, endpoint, options.get("params")], default=str, sort_keys=True)
    key = f"url-{hashlib.sha256(facts.encode()).hexdigest()[:32]}"
    if request.local_path is None:
        return key
    try:  # looking at a local file costs nothing, so a change to it is noticed
        status = os.stat(request.local_path)
        return f"{key}-{status.st_mtime_ns}-{status.st_size}"
    except OSError:
        return max((entry.name for entry in entries.glob(f"{key}-*")), default=key)


class Entry:
    """One request's folder in the cache."""

    def __init__(self, request: Request) -> None:
        entries = cache_root() / LAYOUT
        self.folder = entries / _key(request, entries)
        self.file = self.folder / "file" / request.file_name
        self.unpacked = self.folder / "unpacked"
        self._extract = request.extract

    def has_file(self) -> bool:
        """The size shows a file that a crash of the machine has cut short; waiting for the disk would be slow."""
        with suppress(OSError):
            return str(self.file.stat().st_size) == (self.folder / "size").read_text()
        return False

    def result(self) -> Path | None:
        if self._extract:
            return self.unpacked if self.unpacked.is_dir() else None
        return self.file if self.has_file() else None

    def add_file(self, path: Path) -> None:
        if not self.has_file():  # another job may have been quicker, and its readers may have the file open
            with write_whole(self.folder / "size", durable=False) as size:
                size.write(str(path.stat().st_size).encode())
            self.file.parent.mkdir(exist_ok=True)
            path.replace(self.file)

    def add_unpacked(self, path: Path) -> None:
        try:
            path.rename(self.unpacked)
        except OSError:
            if not self.unpacked.is_dir():
                raise

"""Where this package keeps files, and how it writes them so that no reader ever sees a part."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

PARTIAL_SUFFIX = ".partial"


@contextmanager
def write_whole(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Write under a temporary name and move it to `path` at the end. `durable` waits for the disk first."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with temporary.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def cache_root() -> Path:
    chosen = os.environ.get("LIGHTNING_RESILIENCE_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("lightning-resilience")


def write_bytes(path: Path, data: bytes, *, durable: bool = False) -> None:
    with write_whole(path, durable=durable) as file:
        file.write(data)


def read_bytes(path: Path | str) -> bytes | None:
    """None if there is no such file."""
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        return file.read()
    return None

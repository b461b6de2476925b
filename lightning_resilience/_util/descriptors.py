"""What a process has open. Outside Linux that can't be told, and it seems to have nothing."""

import os
from contextlib import suppress


def open_files(process: int | str = "self") -> dict[int, str]:
    """What each descriptor refers to."""
    folder, found = f"/proc/{process}/fd", {}
    with suppress(OSError):
        for name in os.listdir(folder):
            with suppress(OSError):  # the listing's own
                found[int(name)] = os.readlink(f"{folder}/{name}")
    return found


def inheritable_files() -> dict[int, str]:
    """Those that outlast an `exec`: what this process has inherited, and what some native libraries open."""
    found = {}
    for descriptor, target in open_files().items():
        with suppress(OSError):
            if os.get_inheritable(descriptor):
                found[descriptor] = target
    return found

"""Shows how far a download is: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from typing import Any

from tqdm import tqdm

from lightning_resilience._util.console import say

LINE_INTERVAL = 15.0


def _size(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


class Progress:
    """Shows how far a download is."""

    def __init__(self, url: str, name: str, *, in_background: bool) -> None:
        self._name = name
        self._started = self._last_line = time.monotonic()
        self._bar: Any = None
        say(f"downloading {url}" + (" in the background" if in_background else ""))
        if sys.stderr.isatty() and not in_background:  # Lightning's own bar has the line then
            self._bar = tqdm(desc=f"[resilience] {name}", unit="B", unit_scale=True, leave=False, file=sys.stderr)

    def show(self, received: int, total: int | None) -> None:
        if self._bar is not None:
            self._bar.total = total
            self._bar.update(received - self._bar.n)
        elif time.monotonic() - self._last_line > LINE_INTERVAL:
            self._last_line = time.monotonic()
            say(f"{self._name}: {_size(received)}" + (f" of {_size(total)}" if total else ""))

    def close(self, received: int | None) -> None:
        """`received` is None if the download failed."""
        if self._bar is not None:
            self._bar.close()
        if received is not None:
            say(f"downloaded {self._name}: {_size(received)} in {time.monotonic() - self._started:.1f} s")

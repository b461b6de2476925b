"""The loop in which a rank waits for another. A verdict does not blame the waiter."""

import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

from lightning_resilience.diagnosis.stacks import WAIT_LOOP, mark
from lightning_resilience.watch.stopwatch import running_time

T = TypeVar("T")


@mark(WAIT_LOOP)
def wait_for_other_ranks(look: Callable[[float], T | None], seconds: float) -> T | None:
    """Call `look` with the time waited until it finds something. None after `seconds`, not counting suspensions."""
    waited = 0.0
    wall, cpu = time.monotonic(), time.process_time()

    def look_again() -> T | None:
        nonlocal waited, wall, cpu
        last_wall, last_cpu, wall, cpu = wall, cpu, time.monotonic(), time.process_time()
        waited += running_time(wall - last_wall, cpu - last_cpu)
        return look(waited)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda found: found is None),
        wait=lambda _: min(0.001 + waited / 10, 0.2),
        stop=lambda _: waited > seconds,
        retry_error_callback=lambda _: None,
    )
    return retrying(look_again)

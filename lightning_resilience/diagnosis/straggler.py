"""Finds a rank that is steadily slower than the rest."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Nearly all of its steps must exceed nearly all of a typical rank's by this factor and by this many seconds.
_FACTOR, _SECONDS = 1.15, 0.02


class Pace(NamedTuple):
    """Seconds in each of a few steps, without the time spent waiting for other ranks."""

    host: str
    data: Sequence[float]
    compute: Sequence[float]

    def quintiles(self) -> list[float]:
        return statistics.quantiles(map(sum, zip(self.data, self.compute, strict=True)), n=5)


def describe_straggler(paces: Mapping[int, Pace]) -> str | None:
    if len(paces) < 2:
        return None
    rank = max(paces, key=lambda rank: paces[rank].quintiles()[0])
    slow, others = paces[rank], [pace for peer, pace in paces.items() if peer != rank]
    usual = statistics.median_low(pace.quintiles()[-1] for pace in others)
    if slow.quintiles()[0] < max(usual * _FACTOR, usual + _SECONDS):
        return None
    own = statistics.median(slow.data), statistics.median(slow.compute)
    typical = (
        statistics.median_low(statistics.median(pace.data) for pace in others),
        statistics.median_low(statistics.median(pace.compute) for pace in others),
    )
    part = int(own[1] - typical[1] > own[0] - typical[0])
    return (
        f"rank {rank} ({slow.host}) is steadily slower than the others, and they wait for it: the time goes to "
        f"{('loading data', 'compute')[part]}, {own[part] * 1000:.0f} ms a step against {typical[part] * 1000:.0f} ms."
    )

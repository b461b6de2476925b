"""The public functions that wait for other ranks, and how they find them outside a watched Trainer call."""

from lightning_resilience._util.this_process import PROCESS
from lightning_resilience.artifacts.artifact import Artifact
from lightning_resilience.launch.membership import group_between_calls
from lightning_resilience.sync.meeting import BarrierError
from lightning_resilience.sync.rank_zero import barrier, rank_zero_first, run_on_rank_zero

__all__ = ["Artifact", "BarrierError", "barrier", "rank_zero_first", "run_on_rank_zero"]


PROCESS.find_group = group_between_calls

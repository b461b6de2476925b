"""The public functions that wait for other ranks, and how they find them outside a watched Trainer call."""

import os

import torch.distributed as dist
from lightning.fabric.plugins.environments import SLURMEnvironment
from torch.utils.data import get_worker_info

from lightning_resilience._compat.torch_private import is_distributed
from lightning_resilience.artifacts.artifact import Artifact
from lightning_resilience.launch import launcher
from lightning_resilience.launch.membership import Place, assemble_group
from lightning_resilience.sync import rank_group
from lightning_resilience.sync.meeting import BarrierError
from lightning_resilience.sync.rank_group import RankGroup
from lightning_resilience.sync.rank_zero import barrier, rank_zero_first, run_on_rank_zero

__all__ = ["Artifact", "BarrierError", "barrier", "rank_zero_first", "run_on_rank_zero"]


def _place() -> Place | None:
    env = os.environ
    address = env.get("MASTER_ADDR", "127.0.0.1"), int(env.get("MASTER_PORT", 0))
    if is_distributed():
        return Place(dist.get_rank(), dist.get_world_size(), address)
    if launcher.agent:
        return Place(launcher.agent.first_rank + int(env["LOCAL_RANK"]), launcher.agent.world_size, address)
    if "RANK" not in env and SLURMEnvironment.detect():
        slurm = SLURMEnvironment()
        if "SLURM_STEP_ID" in env:  # the batch script itself has the same variables, but is one process
            return Place(slurm.global_rank(), slurm.world_size(), (slurm.main_address, slurm.main_port))
    if "WORLD_SIZE" in env and "MASTER_PORT" in env and ("RANK" in env or "LOCAL_RANK" in env):
        if "RANK" not in env and env.get("NODE_RANK", "0") != "0":
            raise RuntimeError("Outside a Trainer call, a job on several nodes needs RANK in its environment.")
        return Place(int(env.get("RANK") or env["LOCAL_RANK"]), int(env["WORLD_SIZE"]), address)
    return None


def _find_group(name: str, seconds: float) -> RankGroup | None:
    place = None if get_worker_info() else _place()
    return assemble_group(place, name, seconds) if place and place.world_size > 1 else None


rank_group.find_outside_call = _find_group

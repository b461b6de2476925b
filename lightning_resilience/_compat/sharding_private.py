"""Every use of the private API of FSDP, DTensor and `torch.distributed.checkpoint`, which take a second to import."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed import get_world_size
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

StorageInfo = _StorageInfo
_WRAPPERS = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


def plain_name(name: str) -> str:
    """The name in the model as it was before it was wrapped."""
    return ".".join(part for part in name.split(".") if part and part not in _WRAPPERS)


def local_part(tensor: Tensor) -> Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def offsets_of(tensor: Tensor) -> tuple[int, ...] | None:
    if not isinstance(tensor, DTensor):
        return None
    return tuple(compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1])


def is_kept_equal(tensor: Tensor) -> bool:
    """Whether ranks that hold the same box of it are sure to agree. Tensor parallelism only assumes that they do."""
    if not isinstance(tensor, DTensor) or tensor.device_mesh.size() < get_world_size():
        return False
    return not tensor.placements[-1].is_replicate()


def reshard(model: nn.Module) -> None:
    """An evaluation leaves FSDP2's outermost parameters gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def flat_shards(model: nn.Module) -> Iterator[tuple[nn.Parameter, tuple[int, ...], int, Tensor, bool]]:
    """For each parameter under FSDP: its whole shape, the index of this rank's first element, those elements, and
    whether FSDP spans all ranks.
    """
    for module in FullyShardedDataParallel.fsdp_modules(model):
        handle: Any = module._handle
        if handle is None:
            continue
        flat, replicas = handle.flat_param, getattr(module, "_inter_node_pg", None)
        spans_all = handle.world_size * (replicas.size() if replicas else 1) == get_world_size()
        shard = getattr(flat, "_local_shard", flat).data
        for parameter, shape, info in zip(flat._params, flat._shapes, flat._shard_param_infos, strict=True):
            at, size = (info.offset_in_shard, info.numel_in_shard) if info.in_shard else (0, 0)
            yield parameter, tuple(shape), info.intra_param_start_idx or 0, shard[at : at + size], spans_all


def hides_parameters(model: nn.Module) -> bool:
    return any(not module._use_orig_params for module in FullyShardedDataParallel.fsdp_modules(model))

"""The collectives that make buffers equal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

_BUCKET_BYTES = 250 * 2**20


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    by_kind = defaultdict(list)
    for tensor in tensors:
        by_kind[tensor.dtype, tensor.device].append(tensor)
    for alike in by_kind.values():
        bucket: list[Tensor] = []
        size = 0
        for tensor in alike:
            if bucket and size + tensor.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.nbytes
        yield bucket


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    for part, tensor in zip(flat.split([tensor.numel() for tensor in tensors]), tensors, strict=True):
        tensor.data.copy_(part.view(tensor.shape))  # through `.data`, which like DDP's own sync leaves autograd alone


def send(tensors: Sequence[Tensor], source: int) -> None:
    for bucket in _buckets(tensors):
        flat = _flatten(bucket)
        dist.broadcast(flat.view(torch.uint8), src=source)  # as bytes, since no back end carries every type
        if dist.get_rank() != source:
            _unflatten(flat, bucket)


def _weighted_mean(values: Tensor, weight: float) -> Tensor:
    sums = torch.cat([values * weight, values.new_tensor([weight])])
    dist.all_reduce(sums)
    return sums[:-1] / sums[-1]


def average(tensors: Sequence[Tensor], weight: float) -> None:
    for bucket in _buckets(tensors):
        _unflatten(_weighted_mean(_flatten(bucket).double(), weight), bucket)


def pool_statistics(means: Sequence[Tensor], variances: Sequence[Tensor], weight: float) -> None:
    """The variance of all ranks' samples together is that within the ranks plus that between their means."""
    if means:
        own_mean, own_variance = (_flatten([part.double() for part in parts]) for parts in (means, variances))
        mean = _weighted_mean(own_mean, weight)
        _unflatten(_weighted_mean(own_variance + (own_mean - mean) ** 2, weight), variances)
        _unflatten(mean, means)


def from_all_ranks(values: Sequence[int], device: torch.device, operation: dist.ReduceOp.RedOpType) -> list[int]:
    tensor = torch.tensor(values, dtype=torch.int64, device=device)
    dist.all_reduce(tensor, operation)
    return tensor.tolist()

import torch

from lightning_resilience._compat.differences import move_to_own_pages


def test_moved_tensors_keep_their_values_and_whatever_shares_them():
    flat, seen_by_numpy, shared = (torch.rand(2**20) for _ in range(3))
    tensors = [flat[5:], flat[:6].view(2, 3).t(), seen_by_numpy, shared.share_memory_()]
    array, expected = seen_by_numpy.numpy(), [tensor.clone() for tensor in tensors]
    move_to_own_pages(tensors)
    assert all(map(torch.equal, tensors, expected))
    flat[5] = seen_by_numpy[0] = 7
    assert (tensors[0][0], tensors[1][2, 1], array[0], shared.is_shared()) == (7, 7, 7, True)

"""Fresh host memory in huge pages. Faulting small ones in takes three times as long as the copy that fills them."""

import ctypes
import mmap

import torch

HUGE_PAGE = 2**21


def copy_on_host(tensor: torch.Tensor) -> torch.Tensor:
    fresh = torch.empty_like(tensor)
    if hasattr(mmap, "MADV_HUGEPAGE") and fresh.nbytes > HUGE_PAGE:
        start = fresh.data_ptr() - fresh.data_ptr() % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(fresh.nbytes), mmap.MADV_HUGEPAGE)
    return fresh.copy_(tensor)

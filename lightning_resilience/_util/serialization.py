"""Turns state into plain data that is quick to write and safe to read from another process."""

import copy
import io
import pickle
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from lightning_resilience._util.patches import setting
from lightning_resilience._util.progress import note_progress

#: What torch and Lightning call a `state_dict` or a checkpoint. Its keys are its owner's business.
StateDict = dict[str, Any]
#: A tensor as (dtype, shape, contents).
Packed = tuple[str, tuple[int, ...], bytes | bytearray]

SMALL_TENSOR_BYTES = 64 * 1024
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_CHECKSUM_BLOCK = 2**20
_ATOMS = frozenset((int, float, bool, str, bytes, type(None)))
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def is_ordinary(tensor: object) -> bool:
    """Whether it is a dense tensor with contents that can be read as bytes."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_meta)
    )


def reinterpret(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The tensor's bytes as a flat tensor of another type."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.new_empty(flat.shape).copy_(flat)).view(dtype)


def fingerprints(named: Iterable[tuple[str, torch.Tensor]]) -> dict[str, int]:
    """A checksum of each tensor's contents. Version counters would miss writes through `.data`."""
    return read_fingerprints(begin_fingerprints(named))


def begin_fingerprints(named: Iterable[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """The part that runs on the tensors' device, and waits for nothing."""
    sums, factors = {}, {}
    for name, tensor in named:
        if is_ordinary(tensor):
            words = reinterpret(tensor, _INTEGER_OF_SIZE[tensor.element_size()])
            if words.element_size() < 4:
                words = torch.cat([words, words.new_zeros(-len(words) % 4)]).view(torch.int32)
            # Weighted by position, or a mask that moves or a permutation would go unseen.
            if (kind := (length := min(len(words), _CHECKSUM_BLOCK), words.dtype, words.device)) not in factors:
                factors[kind] = torch.arange(1, 2 * length + 2, 2, dtype=words.dtype, device=words.device)
            blocks = [
                (block * factors[kind][: len(block)]).sum(dtype=words.dtype) for block in words.split(_CHECKSUM_BLOCK)
            ]
            sums[name] = torch.stack(blocks)
    return sums


def read_fingerprints(sums: Mapping[str, torch.Tensor]) -> dict[str, int]:
    found: dict[str, int] = {}
    for device in {blocks.device for blocks in sums.values()}:  # one copy from each
        parts = {name: blocks.view(torch.uint8) for name, blocks in sums.items() if blocks.device == device}
        contents = io.BytesIO(torch.cat(list(parts.values())).cpu().numpy().tobytes())
        found |= {name: zlib.crc32(contents.read(len(part))) for name, part in parts.items()}
    return found


_pack_later: ContextVar[Callable[[torch.Tensor], bytearray | None] | None] = ContextVar("pack_later", default=None)


#: Inside, `pack` offers each tensor to a function, which may return the place where its contents will be.
packing_later = partial(setting, _pack_later)


def pack(tensor: torch.Tensor) -> Packed:
    if (note := _pack_later.get()) and (later := note(tensor)) is not None:
        return _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), later
    try:
        contents = tensor.numpy()
    except (TypeError, RuntimeError):  # on a GPU, with a gradient, or of a type that NumPy lacks
        contents = reinterpret(tensor.cpu(), torch.uint8).numpy()
    return _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), contents.tobytes()


def unpack(packed: Packed) -> torch.Tensor:
    dtype, shape, contents = packed
    if not contents:
        return torch.empty(shape, dtype=_DTYPES[dtype])
    return torch.frombuffer(bytearray(contents), dtype=_DTYPES[dtype]).reshape(shape).clone()


def pack_tree(node: Any) -> Any:
    """Plain data for containers of tensors and arrays. Raises `TypeError` for anything else."""
    if type(node) in _ATOMS:
        return node
    if isinstance(node, dict):
        return "dict", [(pack_tree(key), pack_tree(value)) for key, value in node.items()]
    if type(node) in _CONTAINERS.values():
        return type(node).__name__, [pack_tree(item) for item in node]
    if is_ordinary(node):
        return "tensor", pack(node)
    if isinstance(node, np.ndarray | np.generic) and not node.dtype.hasobject:
        return "array" if isinstance(node, np.ndarray) else "scalar", (node.dtype.str, node.shape, node.tobytes())
    raise TypeError(f"a {type(node).__name__} is not plain data")


def unpack_tree(node: Any) -> Any:
    if type(node) in _ATOMS:
        return node
    kind, contents = node
    if kind == "dict":
        return {unpack_tree(key): unpack_tree(value) for key, value in contents}
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](map(unpack_tree, contents))
    if kind == "tensor":
        return unpack(contents)
    array = np.frombuffer(contents[2], contents[0]).reshape(contents[1]).copy()
    return array if kind == "array" else array[()]


def dumps(plain: object) -> bytes:
    return pickle.dumps(plain, protocol=5)  # the first with a bytearray that names no class


class PlainUnpickler(pickle.Unpickler):
    """Refuses every class and function."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"Data from another process must be plain data, but it refers to {module}.{name}.")


def loads(data: bytes) -> Any:
    """Reads only numbers, strings and containers of them: the data may have come through the store."""
    return PlainUnpickler(io.BytesIO(data)).load()


def copy_small(state: Any) -> Any:
    """A copy of what is small. A large tensor is shared, because it changes only when the weights do."""
    return _rebuild(state, _copy_if_small)


def copy_to_host(state: Any, spare: dict[object, list[torch.Tensor]] | None = None) -> Any:
    """A copy with every tensor in host memory. Tied weights stay tied.

    It fills the `spare` tensors of `host_tensors` where it can, which is several times as fast as fresh memory.
    """
    copies: dict[object, torch.Tensor] = {}

    def copy_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf if spare is None else _deep_copy(leaf)  # with `spare`, training goes on before it is written
        key = (leaf.device, leaf.data_ptr(), leaf.dtype, leaf.shape, leaf.stride()) if is_ordinary(leaf) else id(leaf)
        if key not in copies:
            note_progress()
            if spare is None or not is_ordinary(leaf) or leaf.nbytes <= SMALL_TENSOR_BYTES:
                copies[key] = leaf.detach().to("cpu", copy=True)
            elif fitting := spare.get((leaf.dtype, leaf.shape)):
                copies[key] = fitting.pop().copy_(leaf.detach())
            else:
                copies[key] = torch.empty_like(leaf, device="cpu", pin_memory=leaf.is_cuda).copy_(leaf.detach())
        return copies[key]

    return _rebuild(state, copy_leaf)


def _deep_copy(leaf: Any) -> Any:
    try:
        return copy.deepcopy(leaf)
    except Exception:  # such as a tensor with a graph inside it, which can still be saved
        return leaf


def host_tensors(copied: Any) -> dict[object, list[torch.Tensor]]:
    """The large tensors of a copy that is no longer needed, by their type and shape."""
    leaves: dict[int, torch.Tensor] = {}
    _rebuild(copied, lambda leaf: is_ordinary(leaf) and leaves.setdefault(id(leaf), leaf))
    spare: dict[object, list[torch.Tensor]] = {}
    for leaf in leaves.values():
        spare.setdefault((leaf.dtype, leaf.shape), []).append(leaf)
    return spare


def tensor_bytes(state: Any) -> int:
    sizes = []
    _rebuild(state, lambda leaf: sizes.append(leaf.nbytes if is_ordinary(leaf) else 0))
    return sum(sizes)


def _copy_if_small(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().clone() if leaf.numel() * leaf.element_size() <= SMALL_TENSOR_BYTES else leaf
    return copy.copy(leaf)


def _rebuild(node: Any, change_leaf: Callable[[Any], Any]) -> Any:
    kind = type(node)
    if kind in _ATOMS:
        return node
    if isinstance(node, dict):
        rebuilt = copy.copy(node)  # keeps the class, and a state dict's `_metadata`
        for key, value in node.items():
            if type(value) not in _ATOMS:
                rebuilt[key] = _rebuild(value, change_leaf)
        return rebuilt
    if kind is list or kind is tuple:
        return kind([_rebuild(item, change_leaf) for item in node])
    return change_leaf(node)

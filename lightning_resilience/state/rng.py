"""The random number generators' states, as plain data."""

import random
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lightning_resilience._util.serialization import StateDict, memory_at, pack, unpack
from lightning_resilience.state.source import StateSource

# A Mersenne Twister's words and its position. Python's are several times as quick to pickle as bytes.
_WORDS = struct.Struct("<625I")
_PYTHONS: Any = random.random.__self__  # type: ignore[attr-defined]


def _read_python() -> tuple[Any, ...]:
    version, words, gaussian = random.getstate()
    return version, _WORDS.pack(*words), gaussian


def _read_numpy() -> tuple[Any, ...]:
    algorithm, key, *rest = np.random.get_state()
    return algorithm, np.asarray(key).tobytes(), *rest


class _Twisters:
    """Python's and NumPy's states are copied word by word, so each is read only once its memory has changed."""

    def __init__(self) -> None:
        self._python_mark: object = None
        self._numpy_mark = b""
        self._python = self._numpy = tuple[Any, ...]()

    def python(self) -> tuple[Any, ...]:
        mark = memory_at(id(_PYTHONS), type(_PYTHONS).__basicsize__).tobytes(), _PYTHONS.gauss_next
        if mark != self._python_mark:
            self._python_mark, self._python = mark, _read_python()
        return self._python

    def numpy(self) -> tuple[Any, ...]:
        bits: Any = np.random.get_bit_generator()  # type: ignore[attr-defined]
        mark = memory_at(bits.ctypes.state_address, _WORDS.size).tobytes() if type(bits) is np.random.MT19937 else b""
        if not mark or mark != self._numpy_mark or self._numpy[3]:  # a spare normal value is used up without a trace
            self._numpy_mark, self._numpy = mark, _read_numpy()
        return self._numpy


def capture(
    device: torch.device, generators: Sequence[torch.Generator], twisters: _Twisters | None = None
) -> StateDict:
    state = {
        "python": twisters.python() if twisters else _read_python(),
        "numpy": twisters.numpy() if twisters else _read_numpy(),
        "torch": pack(torch.get_rng_state()),
        "generators": [pack(generator.get_state()) for generator in generators],
    }
    if device.type in ("cuda", "mps"):
        state[device.type] = pack(torch.get_device_module(device).get_rng_state(device))
    return state


def restore(state: StateDict, device: torch.device, generators: Sequence[torch.Generator]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, _WORDS.unpack(words), gaussian))
    algorithm, key, position, has_gaussian, gaussian = state["numpy"]
    np.random.set_state((algorithm, np.frombuffer(key, dtype=np.uint32), position, has_gaussian, gaussian))
    torch.set_rng_state(unpack(state["torch"]))
    for generator, packed in zip(generators, state["generators"], strict=False):
        generator.set_state(unpack(packed))
    if device.type in state:
        torch.get_device_module(device).set_rng_state(unpack(state[device.type]), device)


class RandomNumbers(StateSource):
    """The global generators, and the loaders' own."""

    key, is_bulky = "random numbers", True

    def __init__(self, device: torch.device, find_generators: Callable[[], list[torch.Generator]]) -> None:
        self._device, self._find_generators = device, find_generators
        self._generators: list[torch.Generator] = []
        self._twisters = _Twisters()

    def rescan(self) -> None:
        self._generators = self._find_generators()

    def capture(self) -> StateDict:
        return capture(self._device, self._generators, self._twisters)

    def restore(self, state: StateDict, *, own: bool) -> None:
        if own:  # two ranks must not draw the same numbers
            restore(state, self._device, self._generators)


class InitialSeed(StateSource):
    """What torch was seeded with when the Trainer call began."""

    key, needs_end_of_step = "initial seed", False

    def __init__(self) -> None:
        self._seed = torch.initial_seed()

    def capture(self) -> int:
        return self._seed

    def restore(self, state: int, *, own: bool) -> str | None:
        unseeded = "the script sets no seed, so a split or anything else that it draws before fit differs"
        return unseeded if own and state != self._seed else None


@contextmanager
def sparing(device: torch.device) -> Iterator[None]:
    """Around the save hooks that run in a healthy job."""
    state = capture(device, [])
    try:
        yield
    finally:
        restore(state, device, [])

"""The random number generators' states, as plain data."""

import random
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_resilience._util.serialization import pack, unpack

# Python's state, which is several times as quick to pickle as bytes.
_WORDS = struct.Struct("<625I")


def capture(device: torch.device, generators: Sequence[torch.Generator]) -> dict[str, Any]:
    algorithm, key, *rest = np.random.get_state()
    version, words, gaussian = random.getstate()
    state = {
        "python": (version, _WORDS.pack(*words), gaussian),
        "numpy": (algorithm, np.asarray(key).tobytes(), *rest),
        "torch": pack(torch.get_rng_state()),
        "generators": [pack(generator.get_state()) for generator in generators],
    }
    if device.type in ("cuda", "mps"):
        state[device.type] = pack(torch.get_device_module(device).get_rng_state(device))
    return state


def restore(state: dict[str, Any], device: torch.device, generators: Sequence[torch.Generator]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, _WORDS.unpack(words), gaussian))
    algorithm, key, position, has_gaussian, gaussian = state["numpy"]
    np.random.set_state((algorithm, np.frombuffer(key, dtype=np.uint32), position, has_gaussian, gaussian))
    torch.set_rng_state(unpack(state["torch"]))
    for generator, packed in zip(generators, state["generators"], strict=False):
        generator.set_state(unpack(packed))
    if device.type in state:
        torch.get_device_module(device).set_rng_state(unpack(state[device.type]), device)

"""Our entry in a Lightning checkpoint. It holds only tensors and plain data, so the file opens anywhere."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from lightning_resilience._util import serialization
from lightning_resilience._util.serialization import StateDict
from lightning_resilience.state.snapshot import LoopState, Moment

KEY = "lightning_resilience"
FORMAT = 1


class SavedState(NamedTuple):
    """What a resume needs beyond Lightning's entries."""

    moment: Moment
    world_size: int
    loop: LoopState
    #: Each rank's local state, where it could be had.
    ranks: Mapping[int, bytes]
    #: Why a resume from here will not be exact.
    differences: list[str]

    def add_to(self, checkpoint: StateDict) -> None:
        ranks = {rank: serialization.unpack(("torch.uint8", (len(data),), data)) for rank, data in self.ranks.items()}
        checkpoint[KEY] = {"format": FORMAT, **self._replace(ranks={})._asdict(), "ranks": ranks}

    @classmethod
    def read(cls, checkpoint: Mapping[str, Any], path: object) -> "SavedState":
        entry = dict(checkpoint.get(KEY, {}))
        if (found := entry.pop("format", None)) != FORMAT:
            raise ValueError(
                f"{path} has recovery format {found}, and this release reads format {FORMAT}. "
                "Upgrade lightning-resilience, or start afresh with ResilienceCallback(resume=False)."
            )
        tensors: dict[int, torch.Tensor] = entry["ranks"]
        entry["ranks"] = {rank: bytes(serialization.pack(tensor)[2]) for rank, tensor in tensors.items()}
        return cls(**entry)

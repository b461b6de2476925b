"""Connects a Trainer whose model is sharded with our sharded checkpoints."""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_resilience._util import serialization
from lightning_resilience.checkpoint.saved_state import KEY
from lightning_resilience.checkpoint.shard_format import ShardReader
from lightning_resilience.checkpoint.sharded_saver import META, WRITERS, rest_of
from lightning_resilience.state.gate import HeldState
from lightning_resilience.state.sharded_state import Entry, ShardedState
from lightning_resilience.trainer.trainer_state import TrainerState

_GROUPS = "optimizer_param_groups"


def sharded_state_of(trainer: Trainer) -> ShardedState:
    assert trainer.strategy.model is not None
    return ShardedState(trainer.strategy.model, trainer.optimizers, trainer.global_rank)


def describe(
    state: TrainerState, shards: ShardedState, held: HeldState
) -> tuple[Iterator[Entry], dict[str, Any], list[str]]:
    snapshot = held.snapshot
    rest, differences = state.around_weights(held, {}, [])
    del rest["state_dict"], rest["optimizer_states"]
    rest[_GROUPS] = settings = snapshot.shared["small"]["param_groups"]
    if shards.has_extra_state():
        differences.append("what a module keeps in get_extra_state is not saved")
    buffers = {
        name: serialization.unpack(packed) for name, packed in serialization.loads(snapshot.local)["buffers"].items()
    }
    entries = shards.entries(buffers | snapshot.shared["mutated weights"], state.optimizer_state_at(snapshot))
    return chain(entries, shards.groups(settings)), rest, differences


def load(trainer: Trainer, ours: Path, original: Callable[..., Any], /, path: Any, **options: Any) -> Any:
    """Takes the place of the strategy's `load_checkpoint`, which would step the optimizer to size its state."""
    if Path(path) != ours:
        return original(path, **options)
    rest = torch.load(ours / META, weights_only=False, map_location="cpu")
    if len(rest[WRITERS]) == trainer.world_size:
        own = torch.load(ours / rest_of(rest[WRITERS][trainer.global_rank]), weights_only=False, map_location="cpu")
        rest = own | {KEY: rest[KEY]}
    with torch.no_grad():
        sharded_state_of(trainer).load(ShardReader(ours, trainer.global_rank), rest[_GROUPS])
    return rest

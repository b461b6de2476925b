import json
import os
import time

import numpy as np
import pytest
import torch

from lightning_resilience import ResilienceCallback
from lightning_resilience._util import serialization
from lightning_resilience.checkpoint.schedule import Schedule
from lightning_resilience.runs import archive, lease
from lightning_resilience.runs.identity import without_free_options
from lightning_resilience.runs.names import Checkpoint
from lightning_resilience.runs.run_folder import RunFolder
from lightning_resilience.runs.storage import Storage


@pytest.mark.parametrize("cost", [0.001, 1, 60, 600])
def test_periodic_saves_keep_to_the_budget_and_come_sooner_after_failures(cost):
    calm, troubled = (Schedule(0, cost, failures=failures).interval(0) for failures in (0, 50))
    assert cost / troubled <= 0.01 and troubled <= calm
    assert Schedule(0, 0.2, failures=3).interval(0) == Schedule(0, 0.2).interval(0) / 2


def test_a_slow_save_begins_early_enough_before_the_end():
    schedule, saves = Schedule(0, 1, duration=40, given_interval=1e9, end=1000), []
    for now in range(0, 1100, 10):
        if schedule.is_due(now, step_seconds=10):
            saves.append(now)
            schedule.last_save = now
    assert saves == [600, 900, 950]


def test_any_flipped_bit_is_found_or_harmless(tmp_path):
    state, path = {"weights": torch.arange(50.0)}, tmp_path / "a.ckpt"
    with path.open("wb") as file:
        archive.write(state, file)
    data = path.read_bytes()
    for index in range(len(data)):
        path.write_bytes(data[:index] + bytes([data[index] ^ 16]) + data[index + 1 :])
        if archive.damage_in(path) is None:
            assert torch.equal(torch.load(path)["weights"], state["weights"]), index


def test_only_our_own_old_checkpoints_are_removed(tmp_path):
    files = RunFolder(tmp_path).checkpoints
    for step in range(1, 7):
        files.add(Checkpoint(3 * step, step, finite=step < 3), lambda file: file.write(b"x"))
    (tmp_path / "checkpoints" / "step-1-3.ckpt").touch()
    files.secure()
    assert [checkpoint.step for checkpoint in files.local()] == [2, 4, 5, 6]
    files.remove_local()
    assert os.listdir(tmp_path / "checkpoints") == ["step-1-3.ckpt"]


@pytest.mark.parametrize("is_alive", [False, True])
def test_a_holder_on_another_host_is_watched_for_a_sign_of_life(tmp_path, monkeypatch, is_alive):
    class Renewed(Storage):
        def read(self, name):
            return json.dumps(["elsewhere", 1, 1.0, time.time() if is_alive else then, 0]).encode()

    then = time.time()
    monkeypatch.setattr(lease, "RENEWAL", 0.05)
    ours = lease.Lease(Renewed(str(tmp_path)), os.getpid())
    assert ours.begin(was_ours=False) != is_alive
    ours.end()


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        ("a.py --devices 0 1 --lr 1 --trainer.max_epochs=3 x", "a.py --lr 1 x"),
        ("a.py trainer.num_nodes=2 +max_steps=5 seed=1", "a.py seed=1"),
        ("a.py --warmup-epochs 2 --epochs 9 devices", "a.py --warmup-epochs 2 devices"),
    ],
)
def test_only_the_world_size_and_the_length_are_left_out_of_a_runs_identity(command, kept):
    assert without_free_options(command.split()) == kept.split()


def test_a_copy_that_is_written_later_shares_nothing_with_training():
    state = {"counter": np.zeros(1), "weights": torch.zeros(50_000)}
    first = serialization.copy_to_host(state, {})
    state["counter"] += 1
    assert first["counter"] == 0
    assert serialization.copy_to_host(state, serialization.host_tensors(first))["weights"] is first["weights"]


def test_a_loaders_state_survives_as_plain_data():
    state = {1: (np.arange(3), np.float32(2)), "b": [torch.ones(2), None, {3}]}
    assert repr(
        serialization.unpack_tree(serialization.loads(serialization.dumps(serialization.pack_tree(state))))
    ) == repr(state)


@pytest.mark.parametrize(
    "arguments",
    [
        {"every_n_train_steps": 0},
        {"train_time_interval": -1},
        {"every_n_train_steps": 5, "train_time_interval": 60},
        {"end_time": 3600},
        {"replay_batches": "yes"},
    ],
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        ResilienceCallback(**arguments)

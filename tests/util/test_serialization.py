import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_resilience._util import serialization


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(3),
        torch.randn(3, 4).T,
        torch.randn(2, requires_grad=True),
        torch.randn(4, 2).bfloat16()[:, 1],
        torch.tensor(1.5).bfloat16(),
        torch.tensor([True, False]),
        torch.empty(0, 3),
        torch.randn(2, dtype=torch.complex64).conj(),
    ],
)
def test_tensors_survive_packing(tensor):
    torch.testing.assert_close(
        serialization.unpack(serialization.loads(serialization.dumps(serialization.pack(tensor)))),
        tensor,
        rtol=0,
        atol=0,
    )


def test_state_from_another_process_cannot_name_code():
    with pytest.raises(pickle.UnpicklingError, match="must be plain data"):
        serialization.loads(pickle.dumps(os.getpid))


def test_a_copy_keeps_tied_weights_tied_and_is_independent():
    weight = torch.ones(2)
    copy = serialization.copy_to_host({"a": weight, "b": [weight.detach()]})
    weight.zero_()
    assert copy["a"] is copy["b"][0] and copy["a"].sum() == 2


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64])
def test_a_fingerprint_sees_values_move(dtype):
    masks = [*torch.eye(7).to(dtype), torch.zeros(7, dtype=dtype)]
    assert len(set(serialization.fingerprints(enumerate(masks)).values())) == 8
    assert serialization.fingerprints([("a", masks[0]), ("b", masks[0][:0])]) == serialization.fingerprints(
        [("a", masks[0].clone()), ("b", masks[1][:0])]
    )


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


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool]),
    st.sampled_from([1, 3, 32, 64, 1024, 2**16]),
    st.sampled_from([1, 2, 64]),
    st.data(),
)
def test_a_fingerprint_sees_any_run_of_values_change(dtype, length, value, data):
    start = data.draw(st.integers(0, length - 1))
    (changed := torch.zeros(length, dtype=dtype))[start : data.draw(st.integers(start + 1, length))] = value
    tensors = [torch.zeros_like(changed), changed, changed.clone(), changed.roll(1)]
    zeros, first, same, moved = serialization.fingerprints(enumerate(tensors)).values()
    assert zeros != first == same and (first == moved) == torch.equal(changed, changed.roll(1))


@pytest.mark.parametrize("length", [2**power for power in range(22)])
def test_zeros_ones_and_minus_ones_have_different_fingerprints(length):
    tensors = [torch.full((length,), value) for value in (0.0, 1.0, -1.0)]
    assert len(set(serialization.fingerprints(enumerate(tensors)).values())) == 3

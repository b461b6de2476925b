import pytest

from lightning_resilience.diagnosis.collectives import UNCOUNTED, Operation, WaitState
from lightning_resilience.diagnosis.deadlock import deadlocked_ranks
from lightning_resilience.diagnosis.straggler import Pace, describe_straggler

GROUPS = {"a": [0, 1], "b": [0, 1], "c": [1, 2]}


def waits(*groups, name="all_reduce", size=4, blocked=True, **begun):
    pending = [Operation(group, 1, name, "", size) for group in groups]
    return WaitState(blocked, pending, pending, dict.fromkeys(groups, 1) | begun, GROUPS)


@pytest.mark.parametrize(
    ("wait_states", "deadlocked"),
    [
        ([waits("a"), waits("a", name="barrier")], [0, 1]),
        ([waits("a"), waits("a", size=8)], [0, 1]),
        ([waits("a"), waits("b")], [0, 1]),
        ([waits("a"), waits("b"), waits("c")], [0, 1, 2]),
        ([waits("a"), waits("a")], []),  # only slow
        ([waits("a", name="all_to_all"), waits("a", name="all_to_all", size=8)], []),
        ([waits("a"), waits("c")], []),  # rank 2 is late
        ([waits("a"), waits("b", "c")], []),  # rank 1 may be waiting for rank 2 alone
        ([waits("a"), waits("b", blocked=False)], []),
        ([waits("a"), waits("b", a=1)], []),  # rank 0's wait state is out of date
        ([waits("a"), waits("b", a=UNCOUNTED)], []),
    ],
)
def test_what_proves_a_deadlock(wait_states, deadlocked):
    assert deadlocked_ranks(dict(enumerate(wait_states))) == deadlocked


@pytest.mark.parametrize(
    ("compute", "warns"), [([1.3] * 12, True), ([1.1] * 12, False), ([1.0] * 6 + [9.0] * 6, False)]
)
def test_only_a_steadily_slow_rank_is_a_straggler(compute, warns):
    paces = {rank: Pace("node", [0.0] * 12, compute if rank == 2 else [1.0] * 12) for rank in range(4)}
    assert (describe_straggler(paces) or "").startswith("rank 2 (node)") == warns

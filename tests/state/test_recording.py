import functools
import os
import pickle
import threading
from argparse import Namespace

import pytest
import torch
import torchmetrics
from torch import nn

from lightning_resilience._util import serialization
from lightning_resilience._util.processes import ProcessId
from lightning_resilience._util.this_process import PROCESS
from lightning_resilience.checkpoint.plan import Offer, choose
from lightning_resilience.comm.node import Node, make_scratch
from lightning_resilience.runs.call_site import CallSite, find_call_site
from lightning_resilience.runs.identity import identify
from lightning_resilience.runs.run_folder import RunFolder
from lightning_resilience.state.changes import Changes
from lightning_resilience.state.gate import StepSnapshot, UpdateGate
from lightning_resilience.state.model_state import ModelState
from lightning_resilience.state.slots import Slots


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


def test_a_metric_collection_continues_where_it_was():
    def collection():
        metrics = [torchmetrics.Precision("binary"), torchmetrics.Recall("binary"), torchmetrics.AUROC("binary")]
        return torchmetrics.MetricCollection(metrics)

    first, second = collection(), collection()
    batches = [(torch.rand(9), torch.randint(2, (9,))) for _ in range(5)]
    recorder = ModelState({"": first})
    for index, batch in enumerate(batches[:4]):
        first.update(*batch)
        state = recorder.capture(())
        if index == 1:
            first.reset()
    ModelState({"": second}).restore(state, torch.device("cpu"))
    for metrics in (first, second):
        metrics.update(*batches[4])
    assert first.compute() == second.compute()


def test_changes_between_probes_are_reported():
    model = nn.Linear(2, 2)
    model.register_buffer("table", torch.zeros(100_000))
    changes = Changes(model)
    changes.at_snapshot()
    counts = changes.write_counts()
    assert changes.unrecorded(counts, ()) == []
    model.bias.detach().add_(1)
    model.table.data[5] = 1
    assert changes.unrecorded(counts, ()) == ["bias", "table"]


@pytest.mark.parametrize(
    ("offers", "oldest_left", "plan"),
    [
        ({0: (27, [(27, 9)]), 1: (24, [(24, 8)])}, 24, (27, 9, [0])),
        ({0: (19, [(18, 6), (19, 6)]), 2: (18, [(18, 6)])}, 18, (18, 6, [0, 2])),
        ({0: (19, [(18, 6), (19, 6)]), 1: (19, [(18, 6), (19, 6)])}, None, (19, 6, [0, 1])),
        ({0: (19, [(18, 6), (19, 6)])}, 15, (18, 6, [0])),
        ({0: (24, [])}, 24, None),
    ],
)
def test_which_snapshot_is_saved(offers, oldest_left, plan):
    assert choose({rank: Offer(*offer) for rank, offer in offers.items()}, oldest_left) == plan


def test_an_update_waits_for_a_save_and_a_save_never_sees_an_update():
    gate = UpdateGate()
    gate.arrive(StepSnapshot(3, 1, "after_batch", {}, b""))
    update = threading.Thread(target=gate.leave, args=(6,))
    with gate.reading(3) as held:
        update.start()
        update.join(0.2)
        assert held and update.is_alive()
    update.join()
    with gate.reading(3) as held:
        assert held is None


def test_a_half_written_slot_is_ignored_and_the_one_before_is_kept(tmp_path):
    slots = Slots(Node(tmp_path, {}), 0)
    for serial in (3, 6, 9):
        slots.write("snapshot", serial, f"state {serial}".encode())
    slots.close()
    assert [slot and slot.state for slot in (slots.read(0, serial) for serial in (3, 6, 9))] == [
        None,
        b"state 6",
        b"state 9",
    ]
    newest = tmp_path / "snapshot-1.0"
    newest.write_bytes(newest.read_bytes()[:-1] + b"x")
    assert slots.read(0, 9) is None


def test_scratch_folders_of_dead_jobs_are_swept_and_live_ones_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_RESILIENCE_SCRATCH", str(tmp_path))
    own = ProcessId.of(os.getpid())
    live, dead = make_scratch("live", [own]), make_scratch("dead", [own._replace(started=-99)])
    make_scratch("new", [own])
    assert (live.exists(), dead.exists()) == (True, False)


def test_a_key_that_is_written_once_may_be_removed_at_any_moment(tmp_path, monkeypatch):
    node = Node(tmp_path, {})
    assert (node.write_once("key", b"first"), node.write_once("key", b"second")) == (b"first", b"first")
    monkeypatch.setattr(os, "link", lambda _, path: os.unlink(path))
    assert node.write_once("key", b"third") == b"third"


def first_call(command=("/a/train.py",), line=1, fold=0, width=2, run_name=None, **settings):
    PROCESS.calls_alike.clear()
    settings |= {"options": Namespace(a=1), "loss": functools.partial(lambda: 0), "tags": {"a", "b"}}
    site = CallSite([("/a/train.py", line)], [("fold", fold)] if fold else [])
    return identify(command, "fit", site, nn.Linear(width, 2), settings, run_name)


def test_a_runs_name_follows_what_defines_the_experiment():
    assert first_call().name == first_call(line=2).name and first_call().name.startswith("train-")
    others = [first_call(("/a/train.py", "-x")), first_call(fold=1), first_call(width=3), first_call(lr=0.2)]
    assert len({found.name for found in [first_call(), *others]}) == 5
    assert first_call(run_name="mine", lr=0.2).name == "mine" != first_call(run_name="mine", fold=1).name


@pytest.mark.parametrize(
    ("before", "after", "same"),
    [
        ("runs/2026-01-31_23-59-59", "runs/2026-02-01_00-00-04", True),
        ("exp_20260131-235959", "exp_20260201-000004", True),
        ("2026-01-31T23:59:59.123456", "2026-02-01T00:00:04.000001", True),
        (1769903999.25, 1769904004.5, True),
        ("/tmp/tmpab_12xyz/out", "/tmp/tmp0q9w8e7r/out", True),
        ("run-3fa85f64", "run-9c1e77b0", True),
        ("fold_0", "fold_1", False),
        ("resnet101", "resnet152", False),
        (0.0012345678901234, 0.0012345678901299, False),
        (1.2345678e-05, 1.2345679e-05, False),
        (100_000, 200_000, False),
    ],
)
def test_a_restart_overlooks_timestamps_and_ids_but_not_settings(before, after, same):
    assert (first_call(value=before).pin == first_call(value=after).pin) == same
    assert first_call(value=before).name != first_call(value=after).name


def test_a_call_site_has_the_simple_values_of_the_loops_around_it():
    for _unrelated in range(2):
        pass
    for fold, (model, size) in enumerate([(nn.ReLU(), (2, 3))]):  # noqa: B007
        values = [find_call_site() for seed in [7]][0].loop_values  # noqa: RUF015
    assert {"fold": 0, "size": (2, 3), "seed": 7}.items() <= dict(values).items()
    assert not {"model", "_unrelated"} & dict(values).keys()


@pytest.mark.parametrize(("text", "message"), [("{", "is damaged"), ('{"format": 2}', "has format 2")])
def test_a_run_record_that_cannot_be_read_is_an_error(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        RunFolder(tmp_path).record()


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64])
def test_a_fingerprint_sees_values_move(dtype):
    masks = [*torch.eye(7).to(dtype), torch.zeros(7, dtype=dtype)]
    assert len(set(serialization.fingerprints(enumerate(masks)).values())) == 8
    assert serialization.fingerprints([("a", masks[0]), ("b", masks[0][:0])]) == serialization.fingerprints(
        [("a", masks[0].clone()), ("b", masks[1][:0])]
    )

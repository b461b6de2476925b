import threading

import torch
import torchmetrics
from torch import nn

from lightning_resilience._util import serialization
from lightning_resilience.comm.node import Node
from lightning_resilience.state.changes import Changes
from lightning_resilience.state.gate import UpdateGate
from lightning_resilience.state.model_state import CopyBudget, Metrics
from lightning_resilience.state.slots import Slots
from lightning_resilience.state.snapshot import StepSnapshot


def test_a_metric_collection_continues_where_it_was():
    def collection():
        metrics = [torchmetrics.Precision("binary"), torchmetrics.Recall("binary"), torchmetrics.AUROC("binary")]
        return torchmetrics.MetricCollection(metrics)

    first, second = collection(), collection()
    batches = [(torch.rand(9), torch.randint(2, (9,))) for _ in range(5)]
    budget = CopyBudget()
    source, target = Metrics({"": first}, budget), Metrics({"": second}, budget)
    source.rescan(), target.rescan()
    for index, batch in enumerate(batches[:4]):
        first.update(*batch)
        _, state = budget.capture(), source.capture()
        if index == 1:
            first.reset()
    target.restore(state, own=True)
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
        slots.write("snapshot", serial, serialization.dumps({"serial": serial}))
    slots.close()
    assert [
        slot and serialization.loads(slot.state)["serial"] for slot in (slots.read(0, serial) for serial in (3, 6, 9))
    ] == [None, 6, 9]
    newest = tmp_path / "snapshot-1.0"
    newest.write_bytes(newest.read_bytes()[:-1] + b"x")
    assert slots.read(0, 9) is None

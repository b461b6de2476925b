"""A step on another rank's batch, run only for its collectives. Under sharding, no rank can sit a step out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchmetrics import Metric

from lightning_resilience._util.patches import Patches
from lightning_resilience.trainer.namespace import Trainer
from lightning_resilience.trainer.trainer_state import stateful_modules


@contextmanager
def leaving_no_trace(trainer: Trainer, results: Any) -> Iterator[None]:
    """Nothing is logged, and metrics end as they began."""
    metrics = {m for root in stateful_modules(trainer).values() for m in root.modules() if isinstance(m, Metric)}
    before = [
        (
            metric,
            metric.update_count,
            {k: s[:] if isinstance(s, list) else s.clone() for k, s in metric.metric_state.items()},
        )
        for metric in metrics
    ]
    patches = Patches()
    patches.around(results, "log", lambda *_, **__: None)
    try:
        yield
    finally:
        patches.undo()
        for metric, updates, states in before:
            vars(metric).update(states, _update_count=updates)

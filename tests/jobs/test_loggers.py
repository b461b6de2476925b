"""A resumed run goes on in the same log, with each row once."""

import csv

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.harness.job import fault

SCRIPT = """
class Model(Toy):
    def training_step(self, batch, batch_idx):
        self.log("step_loss", loss := self.loss(batch), sync_dist=True)
        if self.trainer.is_global_zero:
            self.loggers[0].log_metrics({"own": batch_idx}, step=self.global_step)
        return loss
loggers = [pl.loggers.CSVLogger(FOLDER, "csv"), pl.loggers.TensorBoardLogger(FOLDER, "board")]
fit(Model, logger=loggers, log_every_n_steps=1, callbacks=[pl.callbacks.LearningRateMonitor("epoch")], **EXTRA)
"""


def logs(run):
    (table,), (board,) = run.folder.glob("csv/*/metrics.csv"), run.folder.glob("board/*")
    with table.open() as file:
        rows = [{name: value for name, value in row.items() if value} for row in csv.DictReader(file)]
    events = EventAccumulator(str(board), {"scalars": 0}, purge_orphaned_data=False).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if not tag.startswith("resilience")]
    scalars = {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}
    return [row for row in rows if "resilience/goodput" not in row], scalars


@pytest.mark.parametrize(
    ("extra", "faults"),
    [
        (
            {},
            [
                fault("kill", 0, 0, "on_before_backward"),
                fault("kill", 0, 3, "on_train_batch_end"),
                fault("kill", 0, 6, "on_train_epoch_end"),
                fault("kill", 1, 8, "on_before_backward"),
                fault("kill", 0, 18, "on_train_end"),
            ],
        ),
        ({"callback": {"every_n_train_steps": 4}}, [fault("kill", None, 3), fault("kill", None, 11)]),
    ],
)
def test_csv_and_tensorboard_keep_their_version_and_every_row_once(job, extra, faults):
    script = f"EXTRA = {extra}{SCRIPT}"
    stock, run = job(script, use="stock").run(), job(script, faults=faults).run()
    assert (run.status, run.attempts > len(faults)) == (0, True)
    assert logs(run) == logs(stock)


@pytest.mark.parametrize(
    "logger",
    ["WandbLogger(offline=True, save_dir=FOLDER)", "MLFlowLogger(tracking_uri=f'file:{FOLDER}/mlruns')"],
)
def test_a_tracker_keeps_its_run(job, logger):
    script = f"""
        note = At("on_train_start", lambda trainer: record("run", value=trainer.logger.version))
        fit(logger=pl.loggers.{logger}, callbacks=[note], max_epochs=1)
    """
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    run = job(script, ranks=1, use="callback", faults=[fault("raise", 0, 3)])
    run.env = quiet | {"MLFLOW_ALLOW_FILE_STORE": "true", "HOME": str(run.folder)}
    assert (run.run().status, run.run().status) == (1, 0)
    first, second = (event["value"] for event in run.events("run"))
    assert first and first == second

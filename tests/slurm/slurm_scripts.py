"""The training scripts of `test_slurm.py`."""

import time

from tests.harness.toy import FOLDER, At, fit, gate, pl


def gated(**arguments):
    fit(callbacks=[At("on_train_batch_start", lambda _: gate(), step=8)], **arguments)


def without_requeue():
    gated(plugins=pl.plugins.environments.SLURMEnvironment(auto_requeue=False))


def picks_a_new_folder():
    fit(default_root_dir=FOLDER / str(time.time_ns()))

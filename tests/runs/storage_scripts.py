"""The training scripts of `test_storage.py`."""

import errno
import fcntl

from tests.harness.toy import FOLDER, At, Toy, fit, gate


def on_s3(gate_at=None, then_tests=False):
    gates = [At("on_train_batch_start", lambda _: gate(), step=gate_at)] if gate_at else []
    trainer = fit(callbacks=gates, callback={"dirpath": "s3://bucket/runs"})
    if then_tests:
        trainer.test(Toy())


def has_no_file_locks():
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "no locks")

    fcntl.lockf = no_locks
    fit(callback={"dirpath": FOLDER.parent / "shared"}, callbacks=[At("on_train_batch_start", lambda _: gate())])

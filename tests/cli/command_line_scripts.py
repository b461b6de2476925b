"""The training scripts of `test_command_line.py`."""

import time

from tests.harness.toy import FOLDER, At, first_time, fit, gate, record


def fails_with_markup():
    def fail(trainer):
        if first_time():
            raise ValueError("<script>alert(1)</script> \x1b[2J")

    hooks = [At("on_before_backward", fail, rank=1, step=8), At("on_train_batch_start", lambda _: gate(), step=15)]
    fit(callbacks=hooks)


def has_a_bad_hook(trouble):
    def told(incident):
        record("told", value=[incident["culprit_ranks"], len(list(FOLDER.glob("**/step-*.ckpt")))])
        time.sleep(600 if trouble == "hangs" else 1 / 0)

    fit(callback={"on_incident": told})

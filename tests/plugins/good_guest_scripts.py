"""The training scripts of `test_good_guest.py`."""

import sys

from tests.harness.toy import At, fit, record


def handles_an_error_and_exits():
    try:
        fit(callbacks=[At("on_train_batch_start", lambda _: 1 / 0, step=3)])
    except ZeroDivisionError:
        record("handled")
    sys.exit(3)

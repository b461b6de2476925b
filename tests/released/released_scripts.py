"""The training scripts of `test_released.py`."""

import pickle

from tests.harness.toy import fit


def trains_with_pickled_plugins(path):
    stored = pickle.loads(path.read_bytes())
    fit(strategy=stored["ddp"], callbacks=[stored["callback"], stored["injector"]])

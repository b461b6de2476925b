"""One rank raises while it builds the optimizer, and then hangs in its clean-up.

With `--stock`, the other rank waits for the timeout, and its error is the last thing on the console. Without, the job
tries once more, and ends within seconds on the rank, the line and the error.
"""

import argparse
import atexit
import time
from datetime import timedelta

import lightning.pytorch as pl
from digits import DigitClassifier, digit_loaders

from lightning_resilience import ResilientDDP

TIMEOUT = 10  # in place of 30 minutes


class Misconfigured(DigitClassifier):
    def configure_optimizers(self):
        if self.global_rank == 1:
            atexit.register(time.sleep, 2 * TIMEOUT)  # as a logger that waits for its server does
            self.get_parameter("net.pp_block.weight")
        return super().configure_optimizers()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stock", action="store_true")
    stock = parser.parse_args().stock

    strategy = pl.strategies.DDPStrategy(timeout=timedelta(seconds=TIMEOUT)) if stock else ResilientDDP()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, **quiet)
    trainer.fit(Misconfigured(), *digit_loaders())


if __name__ == "__main__":
    main()

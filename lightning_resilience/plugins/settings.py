"""Where the pickles of release 0.1.0 look for this class."""

from lightning_resilience.trainer.settings import Settings as Settings

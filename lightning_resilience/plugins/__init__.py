"""The public classes: mixins, and a leaf on each of `lightning.pytorch`'s bases."""

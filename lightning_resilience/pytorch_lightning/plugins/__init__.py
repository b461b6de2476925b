"""The public classes, on the bases of `pytorch_lightning`."""

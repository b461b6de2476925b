"""Reads the raw log of any PyTorch job."""

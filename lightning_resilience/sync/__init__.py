"""Ranks waiting for each other outside of collectives: the barrier, and work on rank 0."""

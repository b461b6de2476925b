"""Plumbing: the console, files, processes, serialization."""

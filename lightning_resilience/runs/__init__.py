"""The run's folder: its identity, lease, storage and files."""

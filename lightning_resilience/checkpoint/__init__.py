"""When to save, and writing and choosing checkpoints."""

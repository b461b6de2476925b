"""The `lightning-resilience` command. Nothing here imports torch."""

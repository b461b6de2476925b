"""Messages between ranks, outside the process group."""

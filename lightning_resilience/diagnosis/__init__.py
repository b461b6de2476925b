"""Evidence in, `Incident` out. Nothing here needs torch or a process."""

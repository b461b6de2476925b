"""torch's private API, and every difference between the versions of torch and Python."""

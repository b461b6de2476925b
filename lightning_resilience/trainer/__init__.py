"""The only code that knows Lightning's loops. It imports neither namespace."""

"""Downloads and their cache."""

"""Starting, stopping and restarting the ranks."""

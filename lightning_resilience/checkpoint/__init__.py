"""Bookmarks, the save at failure time, and the run's folder."""

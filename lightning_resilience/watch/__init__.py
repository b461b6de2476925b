"""Phases, deadlines, heartbeats and the watchdog."""

"""From an alarm to the verdict, the save and the exit."""

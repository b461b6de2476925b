"""What a step's state is, and how each kind is captured and restored."""

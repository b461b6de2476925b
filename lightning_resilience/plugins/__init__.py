"""The strategy and the callback. Only this folder knows Lightning."""

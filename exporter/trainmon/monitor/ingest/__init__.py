"""Turns pushes, files, console output and readings into points and events. It decides no state."""

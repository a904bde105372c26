"""The trainer's API."""

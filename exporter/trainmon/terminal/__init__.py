"""Formats runs and findings for a terminal."""

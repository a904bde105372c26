"""Logs that are tables: delimited text or JSON Lines, with a step and a loss."""

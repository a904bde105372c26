"""Decides which run a push or a log belongs to. Nothing outside this package does."""

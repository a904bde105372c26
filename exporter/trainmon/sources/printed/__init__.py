"""Metrics that a job prints: lines in, points out."""

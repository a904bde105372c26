"""`trainmon backfill`: turns old logs into Prometheus series."""

"""What outlives the exporter: runs, their pushed points and GPU readings, in SQLite."""

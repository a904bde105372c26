"""The exporter's settings, from flags, variables and a file."""

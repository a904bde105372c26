"""The checks of `trainmon doctor`. They change nothing."""

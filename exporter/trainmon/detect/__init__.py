"""Points and readings in, findings out. No I/O, and the time is an argument."""

"""The commands, one in each file. They wire the other packages together."""

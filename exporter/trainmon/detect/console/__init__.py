"""The cause of a failure, from a console log."""

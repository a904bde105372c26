"""Errors that a user can fix. Their text is shown as it is, so it names the cause and the fix."""


class SourceError(Exception):
    """A source cannot be read at present."""


class PushError(Exception):
    """A push is refused whole."""

"""Errors that a user can fix. Their text is shown as it is, so it names the cause and the fix."""

from trainmon.model.finding import Localized


class LocalizedError(Exception):
    """An error that a command shows in the user's language."""

    def __init__(self, en: str, zh: str) -> None:
        super().__init__(en)
        self.words = Localized(en, zh)


class SourceError(Exception):
    """A source cannot be read at present."""


class PushError(Exception):
    """A push is refused whole."""

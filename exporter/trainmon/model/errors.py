"""Errors that a user can fix. Their text is shown as it is, so it names the cause and the fix."""

from pathlib import Path

from trainmon.model.finding import Localized
from trainmon.model.lazy import yaml


class LocalizedError(Exception):
    """An error that a command shows in the user's language."""

    def __init__(self, en: str, zh: str) -> None:
        super().__init__(en)
        self.words = Localized(en, zh)


class SourceError(Exception):
    """A source cannot be read at present."""


class PushError(Exception):
    """A push is refused whole."""


def yaml_fault(path: Path, error: Exception | None = None) -> str:
    """Describe the fault. With no `error`, the file is valid YAML but not a mapping."""
    if error is None:
        return f"{path} must hold `key: value` lines, with a space after each colon"
    if not isinstance(error, yaml.MarkedYAMLError):
        return f"{path} is not UTF-8 text, or holds a control character; save it as UTF-8"
    # The parser notices this error a line late.
    if error.context == "while scanning a simple key" and error.context_mark:
        advice = "write `key: value`, with a plain colon and a plain space"
        return f"{path}, line {error.context_mark.line + 1}: {advice}"
    line = error.problem_mark.line + 1 if error.problem_mark else "?"
    has_tab = "'\\t'" in (error.problem or "")
    return f"{path}, line {line}: {'indent with spaces, since YAML allows no tabs' if has_tab else error.problem}"

"""Trouble with monitoring is said once and never raised."""

import logging

# Not `warnings`, which a training script may have turned into errors.
_log = logging.getLogger("trainmon")
_said: set[str] = set()


def warn_once(kind: str, message: str) -> None:
    if kind not in _said:
        _said.add(kind)
        _log.warning("trainmon: %s", message)

"""Trouble with monitoring is said once and never raised."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

Arguments = ParamSpec("Arguments")

# Not `warnings`, which a training script may have turned into errors.
_log = logging.getLogger("trainmon")
_warned: set[str] = set()
prefix = "trainmon: "  # among the training's own lines; our commands mark theirs already


def say(message: str) -> None:
    _log.warning("%s%s", prefix, message)


def warn_once(kind: str, message: str) -> None:
    if kind not in _warned:
        _warned.add(kind)
        say(message)


def never_raise(function: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Its errors do not reach the training."""

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> None:
        try:
            function(*arguments, **keywords)
        except Exception as error:
            warn_once(function.__qualname__, f"{function.__name__} failed, and training goes on: {error!r}")

    return call

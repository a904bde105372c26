"""The client's warnings. A monitoring error is logged once and never raised."""

import logging
import signal
import traceback
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

Arguments = ParamSpec("Arguments")

# This avoids `warnings`, which a training script may have turned into errors.
_log = logging.getLogger("trainmon")
_warned: set[str] = set()
prefix = "trainmon: "  # This marks our lines in a job's output. The commands clear it and add their own.


def say(message: str) -> None:
    _log.warning("%s%s", prefix, message)


def warn_once(kind: str, message: str) -> None:
    if kind not in _warned:
        _warned.add(kind)
        say(message)


def reraise_if_users(error: Exception) -> None:
    """A signal handler runs wherever the thread happens to be, and what it raises is meant for the job."""
    codes = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    for handler in map(signal.getsignal, signal.valid_signals()):
        function = getattr(handler, "func", handler)  # It may be a partial, a method or a callable object.
        candidates = (function, getattr(type(function), "__call__", None))  # noqa: B004
        if any(getattr(each, "__code__", None) in codes for each in candidates):
            raise error


def never_raise(function: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Wrap a function so that its own errors are logged and do not reach the training."""

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> None:
        try:
            function(*arguments, **keywords)
        except Exception as error:
            reraise_if_users(error)
            warn_once(function.__qualname__, f"{function.__name__} failed, and training goes on: {error!r}")

    return call

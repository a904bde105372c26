"""`init`, and the `log` and `finish` that act on the run it began."""

import os
from collections.abc import Mapping

from trainmon.client.run import Run
from trainmon.client.warn import warn_once

_current: Run | None = None


def init(
    run: str | None = None, *, total_steps: int | None = None, config: Mapping[str, object] | None = None
) -> Run:
    """Begin reporting a run to the exporter at `TRAINMON_URL`. It never waits for the exporter."""
    global _current
    _current = Run(run, total_steps=total_steps, config=config)
    return _current


def log(
    values: Mapping[str, object] | None = None,
    step: int | None = None,
    *,
    samples: float | None = None,
    tokens: float | None = None,
) -> None:
    """`Run.log` on the run that `init` began last."""
    if _current is not None:
        _current.log(values, step, samples=samples, tokens=tokens)
    elif not os.environ.get("TRAINMON_DISABLED"):
        warn_once("no run", "log() was called before init(), so nothing is reported")


def finish(exit_code: int = 0) -> None:
    """`Run.finish` on the run that `init` began last."""
    if _current is not None:
        _current.finish(exit_code)

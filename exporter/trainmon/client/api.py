"""`init`, and the `log` and `finish` that act on the run it began."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from trainmon.client import identity
from trainmon.client.run import Run, disabled
from trainmon.client.warn import warn_once

_current: Run | None = None


def init(
    run: str | None = None,
    *,
    total_steps: int | None = None,
    config: object = None,
    tags: Iterable[str] | None = None,
    description: str | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    rank: int | None = None,
    score: str | None = None,
    mode: str | None = None,
) -> Run:
    """Begin reporting a run to the exporter at `TRAINMON_URL`. It never waits for the exporter."""
    begun = begin_run(identity.name_of_run(run), identity.rank() if rank is None else rank)
    begun.update(total_steps=total_steps)
    begun.update(config=config, tags=tags, description=description)
    begun.update(score=score, mode=mode)
    if log_dir is not None:
        begun.write_event_files(log_dir)
    return begun


def begin_run(name: str, rank: int, **details: object) -> Run:
    global _current
    _current = None  # This ends the last run, unless the caller still holds it.
    _current = Run(name, rank, None, **details)
    return _current


def current_run() -> Run | None:
    return _current if _current and _current.open else None


def log(
    values: Mapping[str, Any] | None = None,
    step: int | None = None,
    *,
    samples: Any = None,
    tokens: Any = None,
) -> None:
    """Call `Run.log` on the run that `init` began last."""
    if _current is not None:
        _current.log(values, step, samples=samples, tokens=tokens)
    elif not disabled():
        warn_once("no run", "log() was called before init(), so nothing is reported")


def finish(exit_code: int | None = 0) -> None:
    """Call `Run.finish` on the run that `init` began last."""
    if _current is not None:
        _current.finish(exit_code)

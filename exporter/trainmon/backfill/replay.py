"""Reading a log directory once, through the readers and detectors that watch it live."""

import contextlib
import sys
import time
from collections.abc import Iterator

import click

from trainmon.model.errors import SourceError
from trainmon.model.logs import LogUpdate
from trainmon.monitor.monitor import Monitor
from trainmon.monitor.options import Options
from trainmon.sources.logs.directory import LogDirectory
from trainmon.sources.logs.single_file import SingleFile

LONG_READ_SECONDS = 0.5


def replay(logs: LogDirectory | SingleFile, options: Options) -> Monitor:
    monitor = Monitor(options, time.time())
    for update in read_all(logs):
        monitor.ingest_logs(update, time.time())
    monitor.conclude()
    return monitor


def read_all(logs: LogDirectory | SingleFile) -> Iterator[LogUpdate]:
    """Everything in the directory, with a progress bar if that takes long."""
    show_at = time.monotonic() + LONG_READ_SECONDS
    bar = None
    with contextlib.ExitStack() as stack:
        try:
            for update in logs.poll():
                yield update
                if time.monotonic() > show_at and sys.stderr.isatty():
                    show_at = time.monotonic() + 0.1
                    done, total = logs.progress
                    if bar is None:
                        bar = stack.enter_context(
                            click.progressbar(length=total, label="Reading", file=sys.stderr)
                        )
                    bar.update(done - bar.pos)
        except SourceError as error:
            raise click.ClickException(str(error)) from None

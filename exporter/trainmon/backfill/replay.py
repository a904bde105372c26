"""Reading a log directory or one file once, through the readers and detectors of live watching."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click

from trainmon.model.errors import SourceError
from trainmon.model.logs import CaughtUp, LogChunk, LogUpdate, RunLocation, Unreadable
from trainmon.model.run import run_name
from trainmon.monitor.monitor import Monitor
from trainmon.monitor.options import Options
from trainmon.sources.logs.console import ConsoleTail
from trainmon.sources.logs.directory import LogDirectory
from trainmon.sources.logs.formats import CONSOLE, TABLE, format_of_file
from trainmon.sources.logs.plans import plan_from_texts
from trainmon.sources.logs.tables.columns import NotALogError
from trainmon.sources.logs.tail import Tail


class SingleFile:
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self.progress = (0, 0)  # These are the bytes read, and the bytes found.

    def poll(self) -> Iterator[LogUpdate]:
        try:
            yield from self._read()
        except NotALogError as error:
            yield Unreadable(str(self._path), {str(self._path): str(error)})
        except OSError as error:
            raise SourceError(f"cannot read {self._path}: {error.strerror}") from None

    def _read(self) -> Iterator[LogUpdate]:
        path, status = self._path, self._path.stat()
        log_format, name = format_of_file(path), run_name(path.stem)
        if log_format is CONSOLE:
            for text in ConsoleTail(path, str(path), name, None, named=True).read(status.st_mtime):
                self.progress = text.offset, status.st_size
                yield text
            return
        if log_format is TABLE and not status.st_size:
            raise NotALogError("the file is empty")
        location = RunLocation(str(path), name, name, str(path), ".")
        for content, written, offset, part, _, at_end in Tail(path, log_format, final=True).read():
            if content.rewritten and content.tracker and (shown := run_name(content.tracker.name)):
                location = replace(location, run=shown, long_name=shown)
            self.progress = offset, status.st_size
            content.plan = content.plan or plan_from_texts(content.texts)
            yield LogChunk(location, str(path), content, written, status.st_mtime, part=part, at_end=at_end)
        yield CaughtUp(location.run_path)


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

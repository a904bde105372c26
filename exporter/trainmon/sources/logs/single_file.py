"""One file that the user has named, read as a run of its own."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trainmon.model.errors import SourceError
from trainmon.model.logs import CaughtUp, LogChunk, LogUpdate, RunLocation, Unreadable
from trainmon.model.run import run_name
from trainmon.sources.logs.console import ConsoleTail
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
        place = RunLocation(str(path), name, name, str(path), ".")
        for content, written, offset, part, _, at_end in Tail(path, log_format, final=True).read():
            if content.rewritten and content.tracker and (shown := run_name(content.tracker.name)):
                place = replace(place, run=shown, long_name=shown)
            self.progress, content.plan = (
                (offset, status.st_size),
                content.plan or plan_from_texts(content.texts),
            )
            yield LogChunk(place, str(path), content, written, status.st_mtime, part=part, at_end=at_end)
        yield CaughtUp(place.home)

"""The table of log formats: which files are logs, and what reads each."""

import re
from collections.abc import Callable
from typing import BinaryIO, NamedTuple, Protocol

from trainmon.model.logs import ParsedBatch, Source
from trainmon.sources.logs.events import EventReader
from trainmon.sources.logs.trainer_files import ConsoleReader, JsonLinesReader, TrainerStateReader
from trainmon.sources.logs.visualdl import VisualDLReader


class Reader(Protocol):
    def read(self, file: BinaryIO, offset: int, size: int) -> tuple[ParsedBatch, int]:
        """Read a bounded stretch from `offset`, and say where to go on. No advance means: wait for more."""


class Format(NamedTuple):
    pattern: str  # It matches the whole of a file's name.
    reader: Callable[[], Reader]
    source: Source = "events"
    snapshot: bool = False  # Each file holds the whole log again, and the newest replaces the others.
    backlog: int | None = None  # Of a file that is there already, only the last so many bytes are read.


# rsync and editors keep their half-made copies under names with a leading dot.
VISUALDL = Format(r"(?!\.).*vdlrecords.*", VisualDLReader)
CONSOLE = Format(r"(?!\.).*\.(?:log|out)", ConsoleReader, "console", backlog=2**20)
FORMATS = (
    VISUALDL,
    Format(r"(?!\.).*tfevents.*", EventReader),
    Format(r"trainer_log\.jsonl|logging\.jsonl", JsonLinesReader, "table"),
    Format(r"trainer_state\.json", TrainerStateReader, "checkpoint", snapshot=True),
    CONSOLE,
)
# One expression serves for all rows, since it is tried on every file below a log directory.
_match = re.compile("|".join(f"({each.pattern})" for each in FORMATS), re.DOTALL).fullmatch


def format_of(name: str) -> Format | None:
    match = _match(name)
    return FORMATS[match.lastindex - 1] if match and match.lastindex else None


def is_log(name: str) -> bool:
    """Whether a file makes its directory a run. A console log belongs to the run beside it."""
    return format_of(name) not in (None, CONSOLE)

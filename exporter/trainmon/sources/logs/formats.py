"""The table of log formats: which files are logs, and what reads each."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from trainmon.model.logs import ParsedBatch, Source
from trainmon.sources.logs.console_reader import ConsoleReader
from trainmon.sources.logs.events import EventReader
from trainmon.sources.logs.trainer_files import JsonLinesReader, TrainerStateReader, is_trainer_state
from trainmon.sources.logs.visualdl import VisualDLReader

HEAD_BYTES = 2**16


class Reader(Protocol):
    def read(self, file: BinaryIO, offset: int, size: int) -> tuple[ParsedBatch, int]:
        """Read a bounded stretch from `offset`, and say where to go on. No advance means: wait for more."""


class Format(NamedTuple):
    pattern: str  # It matches the whole of a file's name.
    reader: Callable[[], Reader]
    source: Source = "events"
    snapshot: bool = False  # Each file holds the whole log again, and the newest replaces the others.
    recognises: Callable[[bytes], bool] | None = None  # It judges a file of any name by its first bytes.


# rsync and editors keep their half-made copies under names with a leading dot.
VISUALDL = Format(r"(?!\.).*vdlrecords.*", VisualDLReader)
CONSOLE = Format(
    r"(?!\.)(?:.*\.(?:log|out|err|[oe]\d+)|.*(?:log|stdout|output).*\.txt)", ConsoleReader, "console"
)
FORMATS = (
    VISUALDL,
    Format(r"(?!\.).*tfevents.*", EventReader, recognises=lambda head: b"brain.Event:" in head[:64]),
    Format(r"trainer_log\.jsonl|logging\.jsonl", JsonLinesReader, "table"),
    Format(
        r"trainer_state\.json", TrainerStateReader, "checkpoint", snapshot=True, recognises=is_trainer_state
    ),
    CONSOLE,
)
# One expression serves for all rows, since it is tried on every file below a log directory.
_match = re.compile("|".join(f"({each.pattern})" for each in FORMATS), re.DOTALL).fullmatch


def format_of(name: str) -> Format | None:
    match = _match(name)
    return FORMATS[match.lastindex - 1] if match and match.lastindex else None


def format_of_file(path: Path) -> Format:
    """Choose for a file that the user has named. What no format knows is read as a console log."""
    if (named := format_of(path.name)) not in (None, CONSOLE):
        return named or CONSOLE
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    return next((each for each in FORMATS if each.recognises and each.recognises(head)), CONSOLE)


def is_log(name: str) -> bool:
    """Whether a file makes its directory a run. A console log belongs to the run beside it."""
    return format_of(name) not in (None, CONSOLE)

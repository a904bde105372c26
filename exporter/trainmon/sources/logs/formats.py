"""The table of log formats: which files are logs, and what reads each."""

import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from trainmon.model.logs import ParsedBatch, Source
from trainmon.sources.logs.console_reader import ConsoleReader
from trainmon.sources.logs.events import EventReader
from trainmon.sources.logs.tables import trainers
from trainmon.sources.logs.tables.json_lines import is_verl_log
from trainmon.sources.logs.tables.reader import HEAD_BYTES, TableReader
from trainmon.sources.logs.tables.sniff import is_any_table, is_log_table
from trainmon.sources.logs.trackers.places import SWANLAB_FILE, WANDB_FILE
from trainmon.sources.logs.trackers.swanlab import SwanLabReader
from trainmon.sources.logs.trackers.wandb import WandbReader
from trainmon.sources.logs.trainer_state import TrainerStateReader, is_trainer_state
from trainmon.sources.logs.visualdl import VisualDLReader

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")


class Reader(Protocol):
    def read(self, file: BinaryIO, offset: int, size: int) -> tuple[ParsedBatch, int]:
        """Read a bounded stretch from `offset`, and say where to go on. No advance means: wait for more."""


class Format(NamedTuple):
    pattern: str  # It matches the whole of a file's name.
    reader: Callable[[], Reader]
    source: Source = "events"
    snapshot: bool = False  # Each file holds the whole log again, and the newest replaces the others.
    recognises: Callable[[bytes], bool] | None = None  # It judges a file of any name by its first bytes.
    rewritten: bool = False  # Its writer may write it again, and its reader tells that from a new log.
    own_run: bool = False  # Each file is a run, where otherwise a directory is.


# rsync and editors keep their half-made copies under names with a leading dot.
VISUALDL = Format(r"(?!\.).*vdlrecords.*", VisualDLReader)
CONSOLE = Format(
    r"(?!\.)(?:.*\.(?:log|out|err|[oe]\d+)|.*(?:(?<!dia)(?<!cata)(?<!change)(?<!b)logs?(?:file|ging|ger)?(?![a-z])|stdout|output).*\.txt)",
    ConsoleReader,
    "console",
)
TABLE = Format(
    r"(?:(?:train|training|loss|metrics)[_-]?)?(?:logs?|history|metrics|loss|losses|stats)\.(?:csv|tsv|jsonl)"
    r"|(?:results|summary|progress|training)\.csv|(?:metrics|scalars)\.json",
    TableReader,
    "table",
    recognises=is_log_table,
    rewritten=True,
)
# People keep the tables of several jobs in one directory under such names.
NAMED_TABLE = TABLE._replace(
    pattern=r"(?:summary|history|train(?:ing)?_(?:log|history))[_-].+\.csv", recognises=None, own_run=True
)
# Most files of this name are data sets, so it counts only with its first bytes.
VERL = TABLE._replace(pattern=r"(?!\.).+\.jsonl", recognises=is_verl_log, own_run=True)
FORMATS = (
    VISUALDL,
    Format(r"(?!\.).*tfevents.*", EventReader, recognises=lambda head: b"brain.Event:" in head[:64]),
    TABLE._replace(pattern=trainers.FILE, recognises=trainers.is_trainer_log),
    Format(
        r"trainer_state\.json", TrainerStateReader, "checkpoint", snapshot=True, recognises=is_trainer_state
    ),
    Format(WANDB_FILE, WandbReader, "tracker", recognises=WandbReader.header.opens),
    Format(SWANLAB_FILE, SwanLabReader, "tracker", recognises=SwanLabReader.header.opens),
    TABLE,
    NAMED_TABLE,
    VERL,
    CONSOLE,
)
# One expression serves for all rows, since it is tried on every file below a log directory.
_match = re.compile("|".join(f"({each.pattern})" for each in FORMATS), re.DOTALL).fullmatch


@lru_cache(maxsize=1024)
def format_of(name: str) -> Format | None:
    match = _match(name)
    return FORMATS[match.lastindex - 1] if match and match.lastindex else None


def format_of_file(path: Path) -> Format:
    """Choose for a file that the user has named. What no format knows is read as a console log."""
    if (named := format_of(path.name)) not in (None, CONSOLE, VERL):
        return named or CONSOLE
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    # A table that is no log goes to the table reader too, which says what it lacks.
    is_table = path.suffix.lower() in TABLE_SUFFIXES or (named is None and is_any_table(head))
    other = TABLE if is_table else CONSOLE
    return next((each for each in FORMATS if each.recognises and each.recognises(head)), other)


def is_log(name: str) -> bool:
    """Whether a file makes its directory a run. A console log belongs to the run beside it."""
    found = format_of(name)
    return found is not None and found is not CONSOLE and not found.own_run

"""Which files are logs, and what reads each."""

from typing import BinaryIO, Protocol

from trainmon.model.logs import ParsedBatch
from trainmon.sources.logs.events import EventReader
from trainmon.sources.logs.trainer_files import (
    TRAINER_LOG,
    TRAINER_STATE,
    TrainerLogReader,
    TrainerStateReader,
)
from trainmon.sources.logs.visualdl import VisualDLReader


class Reader(Protocol):
    def read(self, file: BinaryIO, offset: int, size: int) -> tuple[ParsedBatch, int]:
        """Read a bounded stretch from `offset`, and say where to go on. No advance means: wait for more."""


def is_log(name: str) -> bool:
    # rsync and editors keep their half-made copies under names with a leading dot.
    binary = "tfevents" in name or is_visualdl(name)
    return name in (TRAINER_LOG, TRAINER_STATE) or (binary and not name.startswith("."))


def is_visualdl(name: str) -> bool:
    return "vdlrecords" in name


def reader_for(name: str) -> Reader:
    if name == TRAINER_LOG:
        return TrainerLogReader()
    if name == TRAINER_STATE:
        return TrainerStateReader()
    return VisualDLReader() if is_visualdl(name) else EventReader()

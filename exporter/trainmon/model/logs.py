"""What a log directory reports."""

from dataclasses import dataclass, field

from trainmon.model.host import ProcessRef
from trainmon.model.media import Media
from trainmon.model.point import Series
from trainmon.model.run import Plan

SOUND_LEAD = 5.0
SOUND_LAG = 150.0  # a writer may hold points back for 120 s


@dataclass
class ParsedBatch:
    """What a stretch of one file holds."""

    series: list[Series] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)  # the last of each text tag
    media: list[Media] = field(default_factory=list)
    plan: Plan | None = None
    finished: bool = False
    first_tag: str | None = None  # of any kind
    time: float | None = None  # of the last record, on the writer's clock
    damaged: int = 0
    timed: bool = True  # whether each point has a time of its own
    fallback: bool = False  # a coarser copy of what an event file would hold


@dataclass(frozen=True)
class RunLocation:
    """Which run a directory of log files belongs to."""

    source: str  # the watched directory
    run: str
    long_name: str  # used when another watched directory has a run of the same name
    home: str  # the job's own directory as the host spells it, which a push can claim
    dir: str  # relative to the watched directory
    tag_prefix: str = ""  # these keep tags apart where several directories make one run
    tag_suffix: str = ""


@dataclass(frozen=True)
class LogChunk:
    place: RunLocation
    path: str
    content: ParsedBatch
    written: float  # when it was written, as best known, on our clock
    modified: float  # the file's own time
    writer: ProcessRef | None = None  # if the file's name tells, and names this host

    def our_time(self, writers_time: float) -> float:
        """A sound clock is taken as it is, so that reading the file again gives the same times."""
        skew = self.written - (self.content.time or self.written)
        return writers_time if -SOUND_LEAD < skew < SOUND_LAG else writers_time + skew


@dataclass(frozen=True)
class LogsGone:
    """Every file of a run has been deleted."""

    place: RunLocation


@dataclass(frozen=True)
class CaughtUp:
    """A run's files have been read to their end, so its last points are its current ones."""

    place: RunLocation


@dataclass(frozen=True)
class Unreadable:
    source: str
    reasons: dict[str, str]  # by path


@dataclass(frozen=True)
class ConsoleText:
    path: str  # spelt as `RunLocation.home` is
    data: bytes
    written: float
    anew: bool = False  # the file is new to us, or was begun again
    run: str = ""  # its name as a run of its own, if it may be one
    offset: int = 0  # of `data` in the file


LogUpdate = ConsoleText | LogChunk | CaughtUp | LogsGone | Unreadable

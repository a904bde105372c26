"""What a log directory reports."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Literal, get_args

from trainmon.model.host import ProcessRef
from trainmon.model.point import Media, Series
from trainmon.model.run import Plan, StepUnit
from trainmon.model.shelf import Woken

COPY_SECONDS = 60.0  # The files of one copy get their times in any order.
MARK_BYTES = 64  # So many bytes before an offset show whether a file is still the same log.
SETUP_SECONDS = 10.0  # A trainer may log its settings so long before its client starts.
MAX_CLOCK_LEAD = 5.0
MAX_CLOCK_LAG = 150.0  # A writer may hold points back for 120 s.

# Of one job's logs, the first kind that holds the loss is shown. A tracker is W&B or SwanLab.
Source = Literal["events", "tracker", "table", "checkpoint", "console"]
SOURCES: tuple[Source, ...] = get_args(Source)


@dataclass(frozen=True)
class TrackerExit:
    outcome: Literal["finished", "stopped", "failed", "ended"]
    evidence: str = ""


@dataclass(frozen=True)
class TrackerNews:
    """What a tracker's file has told so far, beside its points and settings."""

    name: str
    exit: TrackerExit | None
    trained: bool  # The framework has said that its training is complete.
    holds_back: bool  # The writer flushes only when a buffer is full.
    output_before: bytes  # The job printed these just before its last point, and since.
    output_after: bytes


@dataclass
class ParsedBatch:
    """What a stretch of one file holds."""

    series: list[Series] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)  # Each text tag has its last value.
    media: list[Media] = field(default_factory=list)
    output: bytes = b""  # A console log is also passed on as it is, to be diagnosed.
    plan: Plan | None = None
    finished: bool = False
    first_tag: str | None = None  # It may be a tag of any kind.
    time: float | None = None  # This is the last record's time, on the writer's clock.
    damaged: int = 0
    timed: bool = True  # Each point has a time of its own.
    dated: bool = True  # Those times are in the file. If not, a copy of the file looks new.
    source: Source = "events"
    unit: StepUnit | None = None  # Its steps count these, if it says.
    anew: bool = False  # The log begins here: the file is new to us, or was written again.
    step: int | None = None  # The job had reached this step, whether or not it logged there.
    stride: int = 1  # The file is written only every so many steps.
    pace: float | None = None  # The next point is due so many seconds after the last, if the log tells.
    tracker: TrackerNews | None = None
    # A console's counter has reached its end, which is short of its total if it began at 0.
    complete: bool = False
    staged: bool = False  # A console has named a further fold or stage, so its trainings are one job's.
    # Where a console's steps begin again, these hold the same points, training by training.
    trainings: list["ParsedBatch"] = field(default_factory=list)


OUTPUT = "<output>"  # It stands in for a path, for what a job under `trainmon run` has printed.


@dataclass(frozen=True)
class RunLocation:
    """Which run a directory of log files belongs to."""

    source: str  # This is the watched directory.
    run: str
    long_name: str  # It is used when another watched directory has a run of the same name.
    home: str  # This is the job's own directory as the host spells it, which a push can claim.
    dir: str  # It is relative to the watched directory.
    tag_prefix: str = ""  # These two keep tags apart where several directories make one run.
    tag_suffix: str = ""


@dataclass(frozen=True)
class LogChunk:
    place: RunLocation
    path: str  # This names the log. A trainer_state.json keeps it as it moves between checkpoints.
    content: ParsedBatch
    written: float  # This is our best guess of when it was written, on our clock.
    modified: float  # This is the file's own time.
    writer: ProcessRef | None = None  # It is known if the file's name holds a process of this host.
    file: str = ""  # This is where the log is now, if that is not `path`.
    grown: bool = False  # The log was seen to grow, so something is writing it.
    at_end: bool = True  # Nothing follows it in the file yet.

    @property
    def time(self) -> float:
        """When its last record was written, on the writer's clock."""
        return self.content.time or self.modified

    @property
    def job_time(self) -> float:
        """The chunk belongs to the last job that had begun in its directory by this time."""
        return self.time + (0 if self.content.series else SETUP_SECONDS)

    def our_time(self, writers_time: float) -> float:
        """A plausible clock is taken as it is, so that reading the file again gives the same times."""
        skew = self.written - (self.content.time or self.written)
        return writers_time if -MAX_CLOCK_LEAD < skew < MAX_CLOCK_LAG else writers_time + skew


@dataclass(frozen=True)
class LogsGone:
    """Every file of a run has been deleted."""

    place: RunLocation


@dataclass(frozen=True)
class CaughtUp:
    """A run's files have been read to their end, so its last points are its current ones."""

    place: RunLocation


@dataclass(frozen=True)
class Checkpoints:
    """A Trainer has the checkpoints of these steps."""

    place: RunLocation
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Unreadable:
    source: str
    reasons: dict[str, str]  # Keyed by path.


@dataclass(frozen=True)
class ConsoleText:
    path: str  # It is spelt as `RunLocation.home` is.
    data: bytes
    written: float
    anew: bool = False  # The file is new to us, or was written again.
    run: str = ""  # This is its name as a run of its own.
    offset: int = 0  # `data` begins here in the file.
    grown: bool = True  # The log was seen to grow, so something is writing it.
    points: LogChunk | None = None  # These were read from the same lines.
    at_end: bool = True
    named: bool = False  # The user has named it, so it is a run even if it holds no metrics.
    file: str = ""  # Where it lies in a watched directory, it is this file, last changed at this time.
    modified: float = 0.0

    @property
    def homes(self) -> list[str]:
        """The run of `x/train.log` is that file's own, or lives in `x/train/` or in `x/`."""
        path = PurePosixPath(self.path)
        return [self.path, str(path.with_suffix("")), str(path.parent)]


LogUpdate = ConsoleText | LogChunk | CaughtUp | Checkpoints | LogsGone | Unreadable | Woken

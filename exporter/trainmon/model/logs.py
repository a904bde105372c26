"""What a log's reader reports: an ordered list of events, and where the log lies."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal, NamedTuple, get_args

from trainmon.model.host import ProcessRef, Writers
from trainmon.model.point import Media, Series, in_a_row
from trainmon.model.run import Plan, Setting, StepUnit

COPY_SECONDS = 60.0  # Files that are copied together get times this far apart, in any order.
MARK_BYTES = 64  # These bytes before an offset show whether a file is still the same log.
SETUP_SECONDS = 10.0  # A trainer may log its settings this long before its client starts.
MAX_CLOCK_LEAD = 5.0
MAX_CLOCK_LAG = 150.0  # A writer may hold points back for 120 s.
FOUND = "/"  # The files of found jobs lie anywhere, so this is their watched directory.
OUTPUT = "<output>"  # It stands in for a path, for what a job under `trainmon run` has printed.

# Of one job's logs, the first kind that holds the loss is shown. A tracker is W&B or SwanLab.
Source = Literal["events", "tracker", "table", "checkpoint", "console"]
SOURCES: tuple[Source, ...] = get_args(Source)
# A point has the time of day, or only the time since the point before it, or only the time of its file.
Clock = Literal["absolute", "relative", "file"]
# "said": the framework has announced its end. "reached": the loop has come to its total.
# "planned": it has come to a printed setting. "possible": some releases of the framework stop early here.
EndProof = Literal["said", "reached", "planned", "possible"]


class Rewritten:
    """The log begins here: the file is new to us, or was written again."""


class Points(NamedTuple):
    series: list[Series]
    step: int | None = None  # The job had reached this step, whether or not it logged there.
    total: int | None = None
    trial: dict[str, Setting] | None = None  # The job has printed these settings of this training.


@dataclass(frozen=True)
class Restarted:
    """The steps go back, for a resume or for another training."""

    line: str = ""  # In a console, this is the first line with the earlier steps.
    offset: int = 0  # That line begins at this byte of the batch's output.


class NextTraining(Restarted):
    """The steps go back for a further stage, which the job has named."""


class NextTrial(Restarted):
    """The steps go back for a further trial or fold, which is a run of its own."""


class Ended(NamedTuple):
    """The training is over, unless more steps follow."""

    proof: EndProof


@dataclass(frozen=True)
class Exited:
    """A tracker has recorded the end of its process."""

    outcome: Literal["finished", "stopped", "failed", "ended"]
    evidence: str = ""
    trained: bool = False  # The framework has said that its training is complete.
    output_before: bytes = b""  # The job printed these just before its last point, and after it.
    output_after: bytes = b""


LogEvent = Rewritten | Points | Restarted | Ended | Exited


class TrackerInfo(NamedTuple):
    name: str
    holds_back: bool  # The writer flushes only when a buffer is full.


@dataclass
class ParsedBatch:
    """What a stretch of one file holds."""

    events: list[LogEvent] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)  # Each text tag has its last value.
    media: list[Media] = field(default_factory=list)
    output: bytes = b""  # A console log is also passed on as it is, to be diagnosed.
    plan: Plan | None = None
    settings: dict[str, Setting] = field(default_factory=dict)  # These add to what is known of its run.
    first_tag: str | None = None  # It decides the directory's layout, and may be a text's or an image's.
    time: float | None = None  # This is the last record's time, on the writer's clock.
    damaged: int = 0
    clock: Clock = "absolute"
    source: Source = "events"
    unit: StepUnit | None = None  # None means that the log does not say what its steps count.
    stride: int = 1  # The file is written once in this many steps.
    pace: float | None = None  # The next point is due this many seconds after the last, if known.
    tracker: TrackerInfo | None = None

    @property
    def series(self) -> list[Series]:
        found = [each.series for each in self.events if isinstance(each, Points)]
        return found[0] if len(found) == 1 else in_a_row(series for each in found for series in each)

    @property
    def step(self) -> int | None:
        return next((each.step for each in reversed(self.events) if isinstance(each, Points)), None)

    @property
    def rewritten(self) -> bool:
        return any(isinstance(each, Rewritten) for each in self.events[:1])

    @property
    def restart(self) -> Restarted | None:
        return next((each for each in self.events[:1] if isinstance(each, Restarted)), None)

    @property
    def end(self) -> EndProof | None:
        return next((each.proof for each in self.events[-1:] if isinstance(each, Ended)), None)

    def trainings(self) -> Iterator["ParsedBatch"]:
        """Cut it before each restart, so that each part holds one training."""
        cuts = [(index, each.offset) for index, each in enumerate(self.events) if isinstance(each, Restarted)]
        for (start, first_byte), (stop, last_byte) in pairwise([(0, 0), *cuts]):
            events = self.events[start:stop]
            points = next((each for each in events if isinstance(each, Points)), Points([]))
            yield replace(
                self,
                events=events,
                output=self.output[first_byte:last_byte],
                plan=Plan(points.total, saved=points.trial or {}) if points.total or points.trial else None,
                time=self.time and max((each.times[-1] for each in points.series), default=self.time),
                damaged=0,
            )
        start, first_byte = cuts[-1] if cuts else (0, 0)
        yield replace(self, events=self.events[start:], output=self.output[first_byte:]) if cuts else self


@dataclass(frozen=True)
class RunLocation:
    """Where a log lies, and what a run that is made of it is called."""

    source: str  # This is the watched directory. A console log has none.
    run: str
    long_name: str  # It is used when another watched directory has a run of the same name.
    run_path: str  # This is the job's directory, or the console log itself, as the host spells it.
    dir: str  # It is relative to the watched directory.
    tag_prefix: str = ""  # These two keep tags apart where several directories make one run.
    tag_suffix: str = ""


@dataclass(frozen=True)
class LogChunk:
    location: RunLocation
    path: str  # This names the log. A trainer_state.json keeps it as it moves between checkpoints.
    content: ParsedBatch
    written: float  # This is our best guess of when it was written, on our clock.
    modified: float  # This is the file's own time.
    file: str = ""  # This is where the log is now, if that is not `path`.
    offset: int = 0  # The chunk begins at this byte of the file.
    part: int = 0  # This many restarts lie before the chunk in the file.
    grown: bool = False  # The log was seen to grow, so something is writing it.
    at_end: bool = True  # Nothing follows it in the file yet.
    named: bool = False  # The user has named this console log, so it is a run even if it holds no metrics.
    # The file's name holds this process of our host, or the process holds the file.
    writer: ProcessRef | None = None
    user: str = ""  # The file is this user's.
    writers: Writers | None = None  # The output of these processes goes into the file.

    @property
    def time(self) -> float:
        """When its last record was written, on the writer's clock."""
        return self.content.time or self.modified

    @property
    def job_time(self) -> float:
        """The chunk belongs to the last job that had begun in its directory by this time."""
        if self.location.source and not self.content.series:
            return self.time + SETUP_SECONDS
        # Several jobs may share a file's time.
        return self.time + (0 if self.content.clock == "absolute" else 1e-3)

    @property
    def run_paths(self) -> list[str]:
        """Return where its run may lie: for `x/train.log`, in that file itself, in `x/train/` or in `x/`."""
        run_path = self.location.run_path
        return (
            [run_path]
            if self.location.source
            else [run_path, os.path.splitext(run_path)[0], os.path.dirname(run_path)]
        )

    def our_time(self, writers_time: float) -> float:
        """Convert a record's time. A plausible one is kept, so that reading the file again gives the same times."""
        skew = self.written - (self.content.time or self.written)
        return writers_time if -MAX_CLOCK_LEAD < skew < MAX_CLOCK_LAG else writers_time + skew

    def trainings(self) -> list["LogChunk"]:
        """Cut it at each restart, since each part may belong to another run. Only the last has live writers."""
        *earlier, last = self.content.trainings()
        if not earlier:
            return [self]
        chunks, offset = [], self.offset
        for part, content in enumerate((*earlier, last), self.part):
            chunk = replace(self, content=content, offset=offset, part=part)
            chunks.append(chunk if content is last else replace(chunk, at_end=False, writers=None))
            offset += len(content.output)
        return chunks


class LogsGone(NamedTuple):
    """Every file of a directory's job has been deleted, or a console log has."""

    run_path: str


class CaughtUp(NamedTuple):
    """A job's files have been read to their end, so its last points are its current ones."""

    run_path: str


class Checkpoints(NamedTuple):
    """A Trainer has the checkpoints of these steps."""

    run_path: str
    steps: tuple[int, ...]


class Unreadable(NamedTuple):
    source: str  # It is empty for the files of --log.
    reasons: dict[str, str]  # Keyed by path.


class Idle(NamedTuple):
    """All console logs and trackers' files have been read, so none of them can still be attached to an old run."""

    source: str
    prefix: str  # The paths of the directory's files begin with this.
    all_read: bool


@dataclass(frozen=True)
class JobOutput:
    """The part of a file that one job has printed. Other jobs may have come before it there, and may follow."""

    path: str
    start: int = 0
    end: int | None = None
    is_mixed: bool = False  # Another job prints into the file at the same time, so it is not read.


@dataclass(frozen=True)
class FoundJob:
    """A job that ran before trainmon looked: one that holds a GPU, or that `trainmon watch` has named."""

    process: ProcessRef  # Its `alive_at` is its start.
    name: str
    config: dict[str, Setting]
    pids: tuple[int, ...] = ()
    consoles: tuple[str, ...] = ()  # --logdir or --log reads these.
    # These are its other consoles, by their run paths.
    outputs: dict[str, JobOutput] = field(default_factory=dict)
    training: int = 0  # This many trainings of its process came before this one.
    directories: tuple[str, ...] = ()  # These are the run paths of its latest training.
    files: tuple[str, ...] = ()  # These are its event files and tables.
    is_asked_for: bool = False  # It is a run even if it has no loss.
    is_named: bool = False  # Its user has chosen the name.
    is_under_logdir: bool = False  # --logdir or --log reads some of its files.
    is_alive: bool = True
    is_read: bool = False  # Its files have been read to their end.

    @property
    def run_name(self) -> str:
        return f"{self.name}-{self.training + 1}" if self.training else self.name

    @property
    def output_files(self) -> list[str]:
        return [*self.consoles, *(each.path for each in self.outputs.values() if not each.is_mixed)]


LogUpdate = LogChunk | CaughtUp | Checkpoints | LogsGone | Unreadable | Idle | FoundJob


@dataclass(frozen=True, slots=True)
class RunFiles:
    """Where the logs of a run lie that only the history holds."""

    run_paths: tuple[str, ...] = ()
    source: str = ""
    # An old run's files are not read again while they keep these times. That makes a start with thousands quick.
    modified: dict[str, float] = field(default_factory=dict)

"""What a trainer's client sends."""

from dataclasses import dataclass, field

from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Finding, Localized
from trainmon.model.host import ProcessRef
from trainmon.model.run import Outcome, Setting, State

MAX_TAG_LENGTH = 1024
MAX_STEP = 2**63 - 1
MAX_LOG_DIRS = 8
MAX_PHASE_LENGTH = 64
MAX_TEXT_LENGTH = 20_000  # of a description, a traceback or stacks
PAUSED = "paused"  # the phase in which no progress is expected


@dataclass(frozen=True)
class Entry:
    """One call of `log`, or a change of phase. Counts are totals since the client began, so none is ever lost."""

    step: int | None  # None before the first
    time: float
    values: dict[str, float] = field(default_factory=dict)
    samples: float | None = None
    tokens: float | None = None
    phase: str = ""
    event: Finding | None = None  # something that the job did about its own trouble


@dataclass(frozen=True)
class End:
    outcome: Outcome
    error: str = ""  # the traceback
    diagnosis: Diagnosis | None = None  # from a pusher that knows better than a traceback could tell
    action: Localized | None = None  # what the launcher does about it


@dataclass(frozen=True)
class RunMetadata:
    config: dict[str, Setting] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    description: str = ""


@dataclass(frozen=True)
class Allocator:
    """A framework's own count of GPU memory, in bytes."""

    allocated: int
    peak: int  # of `allocated`, over the last steps
    reserved: int  # with its cache
    capacity: int  # what it holds, and what the device has free
    retries: int = 0
    failures: int = 0


@dataclass(frozen=True)
class Push:
    run: str
    client: str  # one `init` in one process
    started: float  # this and the entries' times are on the trainer's clock
    sent: float
    rank: int = 0
    first: int = 0  # how many entries came before these; a push sent twice counts once
    entries: list[Entry] = field(default_factory=list)
    total_steps: int | None = None
    dropped: int = 0  # entries that a full buffer has cost this client so far
    about: RunMetadata | None = None  # None is: as before
    log_dirs: list[str] = field(default_factory=list)
    host: str = ""
    process: ProcessRef | None = None
    gpus: list[str] = field(default_factory=list)  # UUIDs
    launcher: bool = False  # `trainmon run`, whose entries only mark that the job printed something
    parent: str = ""  # the client of the launcher that this process runs under
    stacks: str = ""  # of a hung job, from its launcher
    phase: str = ""
    where: str = ""  # the line that the training thread is on, once it has been quiet for a while
    waiting: bool = False  # whether that line is inside a collective
    memory: Allocator | None = None
    end: End | None = None


@dataclass(frozen=True)
class PushResponse:
    """The answer to a push. It informs, and never commands."""

    run: str  # a launcher's run takes the name that its job gives
    state: State
    quiet: bool = False  # so that it is worth saying where the training thread is
    has_about: bool = True
    interval: float = 1.0  # in seconds; pushing more often gains nothing

"""What a trainer's client sends."""

from dataclasses import dataclass, field

from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Finding
from trainmon.model.host import ProcessRef
from trainmon.model.run import Outcome, Setting

MAX_TAG_LENGTH = 1024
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
    diagnosis: Diagnosis | None = None  # from a pusher that has seen the whole console log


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
    config: dict[str, Setting] = field(default_factory=dict)
    log_dirs: list[str] = field(default_factory=list)
    host: str = ""
    process: ProcessRef | None = None
    gpus: list[str] = field(default_factory=list)  # UUIDs
    launcher: bool = False  # `trainmon run`, whose entries only mark that the job printed something
    phase: str = ""
    where: str = ""  # the line that the training thread is on, once it has been quiet for a while
    waiting: bool = False  # whether that line is inside a collective
    memory: Allocator | None = None
    end: End | None = None

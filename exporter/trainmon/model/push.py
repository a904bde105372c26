"""What a trainer's client sends."""

from dataclasses import dataclass, field

from trainmon.model.host import ProcessRef
from trainmon.model.run import Outcome, Setting

MAX_TAG_LENGTH = 1024


@dataclass(frozen=True)
class Entry:
    """One call of `log`. The counts are totals since the client began, so a lost entry loses none."""

    step: int
    time: float
    values: dict[str, float] = field(default_factory=dict)
    samples: float | None = None
    tokens: float | None = None


@dataclass(frozen=True)
class End:
    outcome: Outcome
    error: str = ""  # the traceback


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
    phase: str = ""
    end: End | None = None

"""What a trainer's client sends."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Finding, Kind, Localized, Severity
from trainmon.model.host import Activity, ProcessRef
from trainmon.model.run import Checkpoint, Mode, Outcome, Setting, State, StepUnit, StopSignal

MAX_TAG_LENGTH = 1024
MAX_STEP = 2**63 - 1
MAX_EARLIER = MAX_LOG_FILES = 200
MAX_LOG_DIRS = 8
MAX_COLLECTIVES = 64
MAX_LINEAGE = 64
MAX_PHASE_LENGTH = 64
MAX_TEXT_LENGTH = 20_000  # This limits a description, a traceback, stacks and the end of the output.
SENDS = "p2p"  # The group of a send or a receive begins with this. Each rank numbers those by itself.
GUARD_EXIT_STATUS = 86
PAUSED = "paused"  # No progress is expected in this phase.
GpusState = Literal["", "sound", "silent", "failed"]  # It is empty for a run with no GPU here.


@dataclass(frozen=True)
class Entry:
    """One call of `log`, or a change of phase. Counts are totals since the client began, so none is ever lost."""

    step: int | None  # It is None before the first step.
    time: float
    values: dict[str, float] = field(default_factory=dict)
    samples: float | None = None
    tokens: float | None = None
    phase: str = ""
    # The job reports what it did about its own trouble, as the memory guard does.
    event: Finding | None = None


@dataclass(frozen=True)
class End:
    outcome: Outcome
    error: str = ""  # This is the traceback.
    diagnosis: Diagnosis | None = None  # The sender may know the cause better than a traceback shows it.
    action: Localized | None = None  # This says what the launcher does about it.
    stopped_by: StopSignal | None = None  # With `ended`, the user has stopped the job by this signal.
    stopped_for: Kind | None = None  # The launcher has sent that signal, as it was asked to on this finding.
    restarts: bool = False  # The launcher is about to start the job again.
    # A shell has hidden the trainer's exit status, so its client and its logs may know more.
    unknown: bool = False
    is_followed: bool = False  # Another trial of its sweep has begun, and will report its own end.


@dataclass(frozen=True)
class RunMetadata:
    config: dict[str, Setting] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    description: str = ""


@dataclass(frozen=True)
class Allocator:
    """A framework's own count of GPU memory, in bytes."""

    allocated: int
    peak: int  # This is the peak of `allocated` over the last steps.
    reserved: int  # This includes its cache.
    capacity: int  # This is what it holds, plus what the device has free.
    retries: int = 0
    failures: int = 0

    @property
    def pressure(self) -> float | None:
        return self.peak / self.capacity if self.capacity > 0 else None


@dataclass(frozen=True)
class Collective:
    """One entry of PyTorch's Flight Recorder."""

    group: str  # This ends in the group's name, after its backend and a key of its ranks.
    number: int
    operation: str
    shape: str
    pending: bool


@dataclass(frozen=True)
class Push:
    run: str
    client: str  # This identifies one `init` in one process.
    started: float  # This and the entries' times are on the trainer's clock.
    sent: float
    rank: int = 0
    first: int = 0  # This many entries came before these, so a push sent twice counts once.
    entries: list[Entry] = field(default_factory=list)
    total_steps: int | None = None
    dropped: int = 0  # The client has dropped this many entries from a full buffer.
    about: RunMetadata | None = None  # None means no change.
    log_dirs: list[str] = field(default_factory=list)
    # These directories were probably written by the job: they appeared below its own while no other trainer worked
    # there.
    nearby_dirs: list[str] = field(default_factory=list)
    host: str = ""
    user: str = ""
    process: ProcessRef | None = None
    gpus: list[str] = field(default_factory=list)  # These are UUIDs.
    # The sender is `trainmon run`, whose entries mark the job's output, or hold what it printed.
    launcher: bool = False
    parent: str = ""  # The sender runs under the `trainmon run` whose first launcher has this client id.
    # The PIDs from a client's process up to that `trainmon run`. A launcher gives its own processes.
    lineage: list[int] = field(default_factory=list)
    score: str = ""  # This tag is the headline metric.
    mode: Mode | None = None
    unit: StepUnit = "step"  # The steps that a launcher has read from the job's output count these.
    trained: bool = False  # That output has said that training is over.
    stacks: str = ""  # A launcher sends the stacks of a hung job.
    console: str = ""  # A launcher sends the masked end of the job's output when that has changed.
    phase: str = ""
    where: str = ""  # A quiet training thread is on this line.
    waiting: bool = False  # That line is inside a collective.
    # The training thread is running or compiling. From a launcher, it means that the job waits for its output's
    # reader, or is between trials.
    working: bool = False
    activity: Activity | None = None  # A launcher measures a quiet job, which the exporter may not see.
    collectives: list[Collective] | None = None  # A quiet rank has called these last.
    world: int = 0  # The job has this many ranks, or 0 if that is unknown.
    data_wait: float | None = None  # It has waited this many seconds for batches.
    # The number of samples of the training thread's stack, and of those that found it waiting for other ranks.
    looks: tuple[int, int] = (0, 0)
    script: str = ""  # Two launches of one command share this key.
    # What may differ between two such launches, such as versions and cores.
    setup: dict[str, str] = field(default_factory=dict)
    memory: Allocator | None = None
    checkpoint: Checkpoint | None = None  # This is the newest in its own directories.
    restartable: bool = False  # `trainmon run` has started it, and its own steps show whether it resumes.
    # The directories of the trainer's earlier trainings. Each maps to False if it is only a guess.
    earlier_trainings: dict[str, bool] = field(default_factory=dict)
    # From the given time on, each directory belongs to this trial alone. The trial may have written there before it
    # was seen.
    own_since: dict[str, float] = field(default_factory=dict)
    # A launcher has found these files. An exporter reads them only if it has the same user and host.
    log_files: list[str] = field(default_factory=list)
    sweep: str = ""  # The trainings of one process, or of one script under one command, share this key.
    end: End | None = None
    job: str = ""  # The ranks of one job on one host share this key. A launcher's changes with each job that it finds.
    # Each further trainer of a script has a launcher of its own. This is the first one's client id.
    first_launcher: str = ""
    trainer_pid: int = 0  # It is 0 until the launcher knows which process of its command trains.
    trainer_exited: bool = False  # A client that comes now is the next trainer's.
    resumed: bool = False  # The trainer has loaded a checkpoint.
    origin: str = ""  # The run has a default name, which is the last part of this path.
    stopping: bool = False  # The user is stopping the job, so what its ranks report next is no failure.
    announced: bool = False  # The sender has told the chats of this end itself.
    # While the exporter was away, the job's own watcher told the chats of everything up to this time.
    told_until: float = 0.0
    # The keys of the chats that this watcher leaves to the exporter, so that none is told twice.
    covered: list[str] = field(default_factory=list)

    @property
    def command(self) -> str:
        """The clients below a launcher know this as their `parent`."""
        return self.first_launcher or self.client


@dataclass(frozen=True)
class PushResponse:
    """The answer to a push. It informs, and never commands."""

    run: str  # This is the run's current name, which may differ from the one that was pushed.
    state: State
    quiet: bool = False  # The run is so quiet that `where` is worth sending.
    has_about: bool = True
    interval: float = 1.0  # Pushes that are fewer seconds apart than this gain nothing.
    step: int | None = None
    stuck: float = 0.0  # It reaches 1 when the run has shown no work for so long that it will hardly recover.
    has_loss: bool = True
    reads_logs: bool | None = None  # The exporter reads those that a launcher has found, if it has any.
    has_client: bool = False  # A client inside the trainer reports to the run, and will tell of its crash.
    client_pid: int = 0  # This is the PID of the first rank in the launcher's job.
    # Clients under these PIDs belong to no launcher yet. A 0 stands for a client that sent no lineage.
    other_clients: list[int] = field(default_factory=list)
    # These are active now. Only a launcher is told.
    findings: dict[Kind, Severity] = field(default_factory=dict)
    began_again: bool = False  # A restart has not resumed, but begun at the first step.
    # The exporter's alerts go to the chats that have these keys.
    chats: list[str] = field(default_factory=list)
    gpus: GpusState = ""  # A launcher starts no job again on a card that has failed.
    # The exporter has added what it knows of the GPUs to the launcher's.
    diagnosis: dict[str, Any] | None = None

    @property
    def client_pids(self) -> list[int]:
        return [*self.other_clients, *filter(None, [self.client_pid])]

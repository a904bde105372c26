"""What a run holds of the host and its GPUs."""

from collections.abc import Collection
from dataclasses import dataclass, field

from trainmon.detect.waiting import Load
from trainmon.model.gpu import CardFault, GpuRoom
from trainmon.model.host import Activity, GpuSetup, HostReading, ProcessRef, ProcessState, Space, TreeUsage
from trainmon.monitor.run.curve_stats import MonotonicCounter
from trainmon.monitor.run.step_timing import load_between

MAX_SPANS = 512


@dataclass
class Span:
    """One attempt's time on one GPU."""

    uuid: str
    start: float
    end: float


@dataclass
class GpuUsage:
    """What a run has used of its GPUs, over all its attempts."""

    gpus: set[str] = field(default_factory=set)  # These are UUIDs.
    joules: float | None = None
    utilization_sum: float = 0.0
    readings: int = 0
    pressure: float = 0.0  # This is the highest seen.
    spans: list[Span] = field(default_factory=list)
    # These are of the present attempt. The first are the cards on which it was seen to hold memory.
    held: set[str] = field(default_factory=set)
    fault: CardFault | None = None
    room: GpuRoom | None = None

    def restart(self) -> None:
        self.held, self.fault, self.room = set(), None, None

    def note_use(self, uuids: Collection[str], launched: float, now: float) -> None:
        self.gpus.update(uuids)
        current = {each.uuid: each for each in self.spans if each.start == launched}
        for uuid in uuids:
            if uuid in current:
                current[uuid].end = now
            else:
                self.spans = [*self.spans, Span(uuid, launched, now)][-MAX_SPANS:]


class Resources:
    def __init__(self, gpu_usage: GpuUsage) -> None:
        self.gpu_usage = gpu_usage
        self.disk: Space | None = None
        # A worker that exits takes its counts with it.
        self.read, self.written = MonotonicCounter(), MonotonicCounter()
        self.restart()

    def restart(self) -> None:
        self.processes: dict[ProcessRef, ProcessState] = {}
        self.tree: TreeUsage | None = None
        self.activity: Activity | None = None
        self.load: Load | None = None
        self.seconds_gone = 0.0
        self.setup: GpuSetup | None = None  # It is read once, when the training has begun.
        # A job that was just discovered is watched for so long before its silence is judged.
        self.seconds_to_settle = 0.0
        self.awaits_driver = False  # The driver has not answered since a crash that a card may have caused.
        self.wants_setup = self.has_room_at_end = False

    def pass_time(self, seconds: float) -> None:
        self.seconds_gone = self.seconds_gone + seconds if self.exits else 0.0
        self.seconds_to_settle -= seconds

    def update(self, run: str, refs: tuple[ProcessRef, ...], reading: HostReading) -> None:
        exits = len(self.exits)
        self.processes = {ref: reading.processes[ref] for ref in refs if ref in reading.processes}
        if len(self.exits) != exits:
            self.seconds_gone = 0.0
        self.activity, self.setup = reading.activity.get(run), reading.setups.get(run, self.setup)
        if tree := reading.trees.get(run):
            self.tree, self.load = tree, self.tree and load_between(self.tree, tree)
            if tree.read_bytes is not None and tree.written_bytes is not None:
                self.read.add([tree.read_bytes])
                self.written.add([tree.written_bytes])
        elif self.gone or not self.processes:
            self.tree = None

    @property
    def exits(self) -> list[int | None]:
        """Return the exit statuses of the processes that are gone, as far as the kernel has told."""
        return [state.exit_status for state in self.processes.values() if state.status == "gone"]

    @property
    def gone(self) -> bool:
        """Whether the run's processes are known, and have all exited."""
        return bool(self.processes) and len(self.exits) == len(self.processes)

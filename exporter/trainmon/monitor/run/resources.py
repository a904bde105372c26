"""What a run holds of the host."""

from trainmon.model.host import Activity, HostReading, ProcessRef, ProcessState, Space, TreeUsage
from trainmon.monitor.run.rates import MonotonicCounter


class Resources:
    def __init__(self) -> None:
        self.disk: Space | None = None
        self.read, self.written = (
            MonotonicCounter(),
            MonotonicCounter(),
        )  # a worker that exits takes its counts with it
        self.restart()

    def restart(self) -> None:
        self.processes: dict[ProcessRef, ProcessState] = {}
        self.tree: TreeUsage | None = None
        self.activity: Activity | None = None
        self.gone_for = 0.0  # seconds

    def pass_time(self, seconds: float) -> None:
        self.gone_for = self.gone_for + seconds if self.gone else 0.0

    def update(self, run: str, refs: tuple[ProcessRef, ...], reading: HostReading) -> None:
        self.processes = {ref: reading.processes[ref] for ref in refs if ref in reading.processes}
        self.activity = reading.activity.get(run)
        if tree := reading.trees.get(run):
            self.tree = tree
            if tree.read_bytes is not None and tree.written_bytes is not None:
                self.read.add([tree.read_bytes])
                self.written.add([tree.written_bytes])
        elif self.gone or not self.processes:
            self.tree = None

    @property
    def gone(self) -> bool:
        """Whether the run's processes are known, and have all exited."""
        return bool(self.processes) and all(state.status == "gone" for state in self.processes.values())

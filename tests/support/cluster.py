"""A monitor in this process, with made-up pushers and a clock that the test moves."""

from unittest import mock

from trainmon.model.gpu import GpuReading
from trainmon.model.host import HostReading, ProcessRef, ProcessState, Space
from trainmon.model.push_protocol import Entry, Push
from trainmon.monitor.ingest import readings
from trainmon.monitor.monitor import Monitor
from trainmon.monitor.options import Options
from trainmon.monitor.run.view import RunView
from trainmon.web.api.run_json import run_json

START = 1_800_000_000.0


class Job:
    """`details[rank]` holds further fields of that rank's pushes."""

    def __init__(self, ranks=1, total=None, name="job", monitor=None, now=START, **options):
        self.now = now
        self.jumped = 0  # how far the exporter's clock has been set; a client's never is
        self.monitor = monitor or Monitor(Options(**options), START)
        self.name, self.total, self.step, self.attempt = name, total, 0, 0
        self.details = [{"gpus": [f"GPU-{rank}"], "process": ProcessRef(100 + rank)} for rank in range(ranks)]
        self.silent = set()  # ranks that send not even heartbeats
        self.gpus = {}  # by rank: the fields of its GPU's reading
        self.launch()

    def launch(self):
        self.attempt += 1
        self._started, self._sent = self.now, [0] * len(self.details)
        self.push()

    def push(self, entries=(), ranks=None, **fields):
        for rank in range(len(self.details)) if ranks is None else ranks:
            if rank not in self.silent:
                client = f"{self.attempt}.{rank}"
                push = Push(
                    *(
                        self.name,
                        client,
                        self._started,
                        self.now - self.jumped,
                        rank,
                        self._sent[rank],
                        list(entries),
                        self.total,
                    ),
                    **self.details[rank] | fields,
                )
                self._sent[rank] += len(entries)
                self.monitor.ingest_push(push, self.now)

    def train(self, steps, seconds=1, ranks=None, **values):
        for _ in range(steps):
            self.wait(seconds)
            self.step += 1
            self.push(
                [Entry(self.step, self.now - self.jumped, values or {"loss": 5 / self.step**0.3})], ranks
            )

    def phase(self, name):
        for details in self.details:
            details["phase"] = name
        self.push([Entry(self.step, self.now, phase=name)])

    def wait(self, seconds):
        while seconds > 0:
            tick = min(seconds, 3)
            seconds -= tick
            self.now += tick
            self.push()
            if self.gpus:
                by_uuid = {f"GPU-{rank}": GpuReading(**fields) for rank, fields in self.gpus.items()}
                readings.ingest_gpu_readings(self.run, by_uuid, self.now)
            self.monitor.tick(tick, self.now)

    def host(self, *statuses, **fields):
        processes = {ProcessRef(100 + rank): ProcessState(status, 0) for rank, status in enumerate(statuses)}
        with mock.patch("time.time", lambda: self.now):
            self.monitor.ingest_host(HostReading(Space(1, 1), None, processes, **fields))

    @property
    def run(self):
        return self.monitor.runs[self.name]

    @property
    def state(self):
        return self.run.lifecycle.state

    @property
    def findings(self):
        return run_json(RunView(self.run))["findings"]

    def finding(self, kind):
        (finding,) = self.findings
        assert finding["kind"] == kind
        return finding

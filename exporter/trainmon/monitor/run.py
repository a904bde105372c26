"""One run: what its files and its pushing ranks say, and the state that follows."""

from collections import deque
from collections.abc import Iterator

from trainmon.detect.rhythm import Rhythm
from trainmon.detect.sharing import shared_logdir, shared_name
from trainmon.model.finding import Cleared
from trainmon.model.host import Wanted
from trainmon.model.logs import LogChunk
from trainmon.model.push import Push
from trainmon.model.run import OUTCOMES, Outcome, Plan, State
from trainmon.monitor.file_log import FileLog
from trainmon.monitor.findings import Findings
from trainmon.monitor.options import Options
from trainmon.monitor.ranks import Rank
from trainmon.monitor.resources import Resources
from trainmon.monitor.track import Track

# Some writers flush every 120 s, so files get five minutes by default where pushes get two.
FILE_FLOORS = 2.5


class Run:
    def __init__(self, name: str, options: Options, watching_since: float) -> None:
        self.name = name
        self.state: State = "running"
        self.attempt = 1
        self.ready = False  # until its files have been read to their end, its last point is an old one
        self.files: FileLog | None = None
        self.ranks: dict[int, Rank] = {}
        self.findings = Findings()
        self.resources = Resources()
        self.last_progress: float | None = None
        self.ended: float | None = None
        self.watched = False  # seen to train while trainmon was up; no other run may raise an alert
        self.silence = 0.0  # seconds for which we have been looking and have seen no progress
        self._options = options
        self._watching_since = watching_since
        self._rhythm = Rhythm()
        self._earlier_ranks: dict[int, Rank] = {}
        self._retired_clients: deque[str] = deque(maxlen=4096)

    @property
    def over(self) -> bool:
        return self.state in OUTCOMES

    @property
    def lead(self) -> Track | None:
        """The track that speaks for the whole run."""
        if self.ranks:
            return self.ranks[min(self.ranks)].track
        return self.files.track if self.files else None

    @property
    def step(self) -> int | None:
        return self.lead.step if self.lead else None

    @property
    def plan(self) -> Plan:
        from_files = self.files.plan if self.files else Plan()
        if not self.ranks:
            return from_files
        pushed = self.ranks[min(self.ranks)].details
        total = pushed.total_steps or from_files.total_steps
        return Plan(total, config=from_files.config | pushed.config)

    @property
    def total_steps(self) -> int | None:
        return self.lead.total_steps(self.plan) if self.lead else None

    @property
    def deadline(self) -> float:
        return self._rhythm.deadline(self._options.stall_after * (1 if self.ranks else FILE_FLOORS))

    @property
    def wanted(self) -> Wanted:
        directories = [self.files.directory] if self.files and self.files.directory else []
        if not self.ranks:
            writers = (self.files.writer,) if self.files and self.files.writer else ()
            return Wanted(writers, tuple(directories))
        pushers = [rank.details for rank in self.ranks.values()]
        # A pushed path means something here only if the process that it comes from is here.
        if local := next((each for each in pushers if each.process in self.resources.processes), None):
            assert local.process
            directories += local.log_dirs or [f"/proc/{local.process.pid}/cwd"]
        return Wanted(tuple(each.process for each in pushers if each.process), tuple(directories))

    def measurements(self) -> Iterator[tuple[int | None, dict[str, float], dict[str, float]]]:
        """Each writer's rank, canonical metrics and scalars. Files supply only what no rank pushes."""
        plan, moving = self.plan, self.state == "running"
        pushed: set[str] = set()
        pushed_tags: set[str] = set()
        for number, rank in sorted(self.ranks.items()):
            values = rank.track.values(plan, moving=moving and rank.end is None)
            scalars = rank.track.scalars.exported()
            pushed.update(values)
            pushed_tags.update(scalars)
            yield number, values, scalars
        if self.files:
            values, scalars = self.files.values(plan, moving=moving), self.files.track.scalars.exported()
            yield None, _without(values, pushed), _without(scalars, pushed_tags)

    def read(self, chunk: LogChunk, now: float) -> int:
        """Take in a piece of a file. Returns how many points were dropped."""
        self.files = self.files or FileLog(chunk.place, self._options)
        shown = self.files.track.scalars.last("loss")
        skew = chunk.written - (chunk.content.time or chunk.written)
        reading = self.files.add(chunk, owner_gone=not shown or now - skew - shown.time > self.deadline)
        if self.ranks:
            if not (self.ended and reading.relaunched and chunk.written > self.ended + self.deadline):
                return reading.dropped
            self._retire_ranks()  # launched again, this time without the client
        if reading.relaunched or (reading.steps and self.state in ("finished", "failed")):
            self._relaunch(chunk.written)
        if reading.rivals:
            self.findings.apply(shared_logdir(*reading.rivals, self.step), chunk.written)
        if reading.steps:
            self._rhythm.add(reading.steps.times)
        if reading.steps or (chunk.content.series and not self.over):
            self._progress(chunk.written, now)
        elif self.last_progress is None:
            self.silence = max(0.0, now - chunk.written)
        if reading.finished and self.state != "finished":
            self._end("finished", chunk.our_time(chunk.content.time or chunk.written))
        return reading.dropped

    def take(self, push: Push, now: float) -> int:
        """Take in a push. Returns how many points were dropped."""
        if push.client in self._retired_clients:
            if push.entries and push.end is None and not self.over:
                self.findings.apply(shared_name(self.step), now)
            return 0
        rank = self._rank_of(push, now)
        skew = now - push.sent
        dropped = 0
        if entries := rank.unseen(push):
            _, dropped = rank.add(entries)
            rank.last_progress = min(now, entries[-1].time + skew)
            if rank.track is self.lead:
                self._rhythm.add(entry.time for entry in entries)
            if self.state not in ("finished", "failed"):
                self._progress(rank.last_progress, now)
        if push.end and rank.end is None:
            rank.end = push.end
            self._settle(now)
        return dropped

    def _rank_of(self, push: Push, now: float) -> Rank:
        rank = self.ranks.get(push.rank)
        if rank and rank.client == push.client:
            return rank
        started = push.started + now - push.sent
        if rank or (self.ended is not None and (started > self.ended or not self.ranks)):
            self._retire_ranks()
            self._relaunch(now)
        self.ranks[push.rank] = Rank(push, self._options, self._earlier_ranks.pop(push.rank, None))
        self.ready, self.watched, self.silence = True, True, 0.0
        return self.ranks[push.rank]

    def _retire_ranks(self) -> None:
        self._retired_clients.extend(rank.client for rank in self.ranks.values())
        self._earlier_ranks |= self.ranks
        self.ranks = {}
        self._rhythm = Rhythm()

    def _settle(self, now: float) -> None:
        """One failed rank fails the run. It has finished when they all have."""
        outcomes = {rank.end.outcome if rank.end else None for rank in self.ranks.values()}
        if self.state == "failed":
            return
        if "failed" in outcomes:
            self._end("failed", now)
        elif None not in outcomes and self.state != "finished":
            self._end("ended" if "ended" in outcomes else "finished", now)

    def wait(self, seconds: float, now: float) -> None:
        """Count time in which progress would have been seen, and judge the silence."""
        self.silence += seconds
        if self.over or self.silence <= self.deadline:
            return
        total, step = self.total_steps, self.step
        done = total is not None and step is not None and step >= total
        self._end("finished" if done else "ended", now - self.silence + self.deadline)

    def _progress(self, time: float, now: float) -> None:
        if self.last_progress is not None and time < self.last_progress:
            return
        if self.watched and not self.ranks:
            self._rhythm.allow(time, self.silence)  # how long this writer holds points back
        self.last_progress, self.silence = time, max(0.0, now - time)
        self.watched |= time >= self._watching_since
        self.state, self.ended = "running", None
        self.findings.apply(Cleared("stall"), now)

    def _relaunch(self, time: float) -> None:
        self.attempt += 1
        self.state, self.ended = "running", None
        self.findings.clear_all(time)
        self._rhythm.skip()

    def _end(self, outcome: Outcome, time: float) -> None:
        self.state, self.ended = outcome, time
        self.findings.clear_all(time)


def _without(values: dict[str, float], names: set[str]) -> dict[str, float]:
    return {name: value for name, value in values.items() if name not in names}

"""One training of a command, as the exporter hears of it: its printed points, its logs, and its end."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence

from trainmon.client.buffer import Call
from trainmon.client.clock import steady_time
from trainmon.client.sender import Sender
from trainmon.client.warn import never_raise
from trainmon.detect.outcome import Evidence
from trainmon.detect.same_points import LossSample
from trainmon.jobs.logs import JobLogs
from trainmon.model.logs import NextTrial, ParsedBatch, Restarted
from trainmon.model.push_protocol import MAX_EARLIER, MAX_LOG_DIRS, MAX_LOG_FILES, PushResponse, RunMetadata
from trainmon.model.run import Setting
from trainmon.wrapper.console import Console
from trainmon.wrapper.programs import Program

FIRST_SEARCH_PAUSE, MAX_SEARCH_PAUSE = 0.5, 60.0
LAST_SEARCH_SECONDS = 1.0


class Training:
    """It waits for the next trainer that writes to its console. It gets a sender once there is one."""

    def __init__(self, console: Console, on_log_dir: Callable[[str], None]) -> None:
        self.console = console
        self.sender: Sender | None = None
        self.programs: list[Program] = []  # These write to the console, or did when it began to train.
        self.trainers: list[Program] = []
        self.is_shared = False  # Its curve has had the lines of several trainers.
        self.evidence: Evidence | None = None  # It is set once its trainers have exited,
        self.ended = 0.0  # at this time.
        self.settings: dict[str, Setting] = {}  # Its trainer has printed these.
        self.batch = ParsedBatch()  # This is the last that was taken.
        self.reported = ParsedBatch()  # This is the last that had a step.
        self._first_step: int | None = None
        self._sample, self._on_log_dir = LossSample(), on_log_dir
        self._logs = JobLogs(self._sample)
        self._found: list[list[str]] = []
        self._is_read: bool | None = None  # The exporter has said so of one of these.
        self._news: float | None = None
        self._step: int | None = None
        self._over = threading.Event()
        # A search may meet a stuck disk, and the job's end must not wait for that.
        self._search = threading.Thread(target=self._keep_searching, name="logs", daemon=True)

    @property
    def has_trained(self) -> bool:
        return self.batch.step is not None or bool(self._found)

    @property
    def receipt(self) -> PushResponse | None:
        return self.sender.receipt if self.sender else None

    @property
    def is_printed(self) -> bool:
        """A client tells the trials apart by itself, and so do log directories that the exporter reads."""
        has_logs = self._found and self._is_read is not False
        return not (has_logs or (self.receipt and self.receipt.has_client) or self.is_shared)

    @property
    def trial(self) -> dict[str, Setting]:
        return self.reported.plan.saved if self.reported.plan and self.is_printed else {}

    def begins_a_trial(self) -> bool:
        """A stage that the job has named is none, and neither is a return to a checkpoint."""
        restart, first = (
            self.batch.restart,
            min((each.steps[0] for each in self.batch.series), default=math.inf),
        )
        is_afresh = type(restart) is Restarted and first <= (self._first_step or 0)
        is_free = self.sender and len(self.trainers) == 1 and not self.evidence and self.is_printed
        return bool(is_free) and (is_afresh or isinstance(restart, NextTrial))

    def forget_steps(self) -> None:
        self._step = self._first_step = None
        self.reported = ParsedBatch()

    def add(self, program: Program) -> None:
        kept = (each for each in self.programs if each.ended is None or each in self.trainers)
        self.programs = [*kept, program]
        self._logs.add_program(program.command, program.process.pid)
        if self._search.ident is None:
            self._search.start()

    def stop_searching(self) -> None:
        """Search once more, since a short job may have written its logs after the last look."""
        self._over.set()
        if self._search.is_alive():
            self._search.join(LAST_SEARCH_SECONDS)

    @never_raise
    def report(self, news: float | None, own_files: Sequence[str]) -> None:
        """Send the last batch, where its logs are, and that the job printed something new at the time `news`."""
        if (sender := self.sender) is None:
            return
        run_paths, (score, mode) = self._found[-1] if self._found else [], self._logs.score
        consoles = [*own_files, *(file for each in self.trainers for file in each.files)]
        certain = [each for each in run_paths if not self._logs.is_guessed(each)]
        earlier = [each[0] for each in self._found[:-1]][-MAX_EARLIER:]
        self._is_read = self._is_read or (sender.receipt.reads_logs if sender.receipt else None)
        # The run is the latest training of these trainers. One `update` keeps the fields together.
        sender.details.update(
            log_dirs=[*dict.fromkeys([*certain, *consoles])][:MAX_LOG_DIRS],
            nearby_dirs=[each for each in run_paths if each not in certain][:MAX_LOG_DIRS],
            earlier_trainings={each: not self._logs.is_guessed(each) for each in earlier},
            log_files=[*self._logs.files][-MAX_LOG_FILES:],
            job=str(len(self._found) or ""),
            score=score,
            mode=mode,
        )
        if news and news != self._news:
            self._news = news
            sender.add(Call(None, news, {}, "", (None, None)))
        batch, now, has_ended = self.batch, steady_time(), self.batch.end == "said"
        if batch.step is not None and not self.evidence:
            self.reported = batch
            if not self.trial.items() <= sender.about.config.items():
                sender.about = RunMetadata(sender.about.config | self.trial)
        if self._first_step is None:
            self._first_step = min((each.steps[0] for each in batch.series), default=None)
        if (
            self.evidence
            or batch.step is None
            or not (batch.series or batch.step != self._step or has_ended != sender.details.get("trained"))
        ):
            return
        sender.details.update(
            total_steps=batch.plan and batch.plan.total_steps, unit=batch.unit, trained=has_ended
        )
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for series in batch.series:
            for step, value in zip(series.steps, series.values, strict=True):
                by_step[step][series.tag] = float(value)
            if series.tag == "train/loss":
                self._sample.add(series)
        for step in sorted(by_step):
            sender.add(Call(step, now, by_step[step], "", (None, None)))
        self._step = batch.step
        sender.add(Call(batch.step, now, {}, "", (None, None)))

    @never_raise
    def _keep_searching(self) -> None:
        watched: set[str] = set()
        pause, is_last = FIRST_SEARCH_PAUSE, False
        while not is_last:
            is_last = self._over.wait(pause)
            pause = min(1.2 * pause, MAX_SEARCH_PAUSE)
            found = self._logs.find(
                [pid for each in self.programs if each.ended is None for pid in each.pids()]
            )
            for run_path in (each for run_paths in found for each in run_paths if each not in watched):
                watched.add(run_path)
                self._on_log_dir(self._logs.folder_of(run_path))
            self._found = found

"""One training of a command, as the exporter hears of it: its printed points, its logs, and its end.

A trainer that trains again shows it twice: its printed steps begin again, and it opens another directory.
Whichever is seen first begins the next trial, which then takes the other.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from trainmon.client.buffer import Call
from trainmon.client.clock import steady_time
from trainmon.client.sender import Sender
from trainmon.client.warn import never_raise
from trainmon.detect.outcome import Evidence
from trainmon.detect.same_points import LossSample
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.logs import NextTrial, ParsedBatch, Restarted
from trainmon.model.push_protocol import PushResponse, RunMetadata
from trainmon.model.run import TRIAL_BEST, TRIAL_VALUE, Setting
from trainmon.sources.printed.trials import FAILED
from trainmon.wrapper.console import Console
from trainmon.wrapper.programs import Program
from trainmon.wrapper.trial_logs import TrialLogs

FREE_TRIALS, SECONDS_A_TRIAL = 100, 10.0  # So many trials get a run, and then one more in each such time.


class Training:
    """It waits for the next trainer that writes to its console. It gets a sender once there is one."""

    def __init__(self, console: Console, on_log_dir: Callable[[str], None]) -> None:
        self.console = console
        self.sender: Sender | None = None
        self.programs: list[Program] = []  # These write to the console, or did when it began to train.
        self.trainers: list[Program] = []
        self.is_shared = False  # Its curve has had the lines of several trainers.
        self.is_followed = False  # Another trial of its sweep was under way when it was closed.
        self.evidence: Evidence | None = None  # It is set once its trainers have exited.
        self.ended = 0.0  # They exited at this time.
        self.settings: dict[str, Setting] = {}  # Its trainer has printed these.
        self.batch = ParsedBatch()  # This is the last that was taken.
        self.reported = ParsedBatch()  # This is the present trial's last that had a step.
        self.moved_at = 0.0  # It last had points or a new step at this time of day.
        self._sample = LossSample()
        self.logs = TrialLogs(self._sample, self._pids, on_log_dir)
        self._is_read: bool | None = None  # Whether the exporter reads its log directories, once it has said.
        self._news: float | None = None
        self._trials = 0  # So many have come before the present one.
        self._first_step: int | None = None
        self._step: int | None = None
        self._is_output_late = False  # What is printed is another trial's, until the steps begin again.

    @property
    def has_trained(self) -> bool:
        return self.batch.step is not None or bool(self.logs.found)

    @property
    def receipt(self) -> PushResponse | None:
        return self.sender.receipt if self.sender else None

    @property
    def script(self) -> str | None:
        return self.trainers[0].script if self.trainers else None

    @property
    def is_printed(self) -> bool:
        """A client tells the trials apart by itself."""
        return not ((self.receipt and self.receipt.has_client) or self.is_shared)

    @property
    def may_be_cut(self) -> bool:
        """Whether the present trial has printed its steps, so that the next can get a sender of its own."""
        is_free = self.sender and len(self.trainers) == 1 and not self.evidence
        return bool(is_free) and self.is_printed and self.reported.step is not None

    @property
    def trial(self) -> dict[str, Setting]:
        saved = self.reported.plan.saved if self.reported.plan and self.is_printed else {}
        return {name: value for name, value in saved.items() if name != FAILED}

    @property
    def has_failed(self) -> bool:
        """Whether Optuna says so of the present trial."""
        return bool(self.reported.plan and FAILED in self.reported.plan.saved)

    def begins_a_trial(self) -> bool:
        """A stage that the job has named is none, and neither is a return to a checkpoint.

        Nor can trainings be cut apart that write on into one file, unless the exporter does not read it.
        """
        restart = self.batch.restart
        first = min((each.steps[0] for each in self.batch.series), default=math.inf)
        is_afresh = type(restart) is Restarted and first <= (self._first_step or 0)
        is_apart = self._is_read is False or not self.logs.are_written_on
        return self.may_be_cut and is_apart and (is_afresh or isinstance(restart, NextTrial))

    def caught_error(self, *, outlived: bool = False) -> Diagnosis | None:
        """Return the error that has ended the present trial, once."""
        return (
            None
            if self.reported.end
            else self.console.take_caught_error(outlived=outlived and not self.has_failed)
        )

    def skips_trial(self) -> bool:
        """A study may make a hundred trials a second. Of so many, only those that beat the best get a run."""
        batch, allowed = self.batch, FREE_TRIALS + self.trainers[0].seconds / SECONDS_A_TRIAL
        last = {each.tag: each.values[-1] for each in batch.series}
        has_lost = last.get(TRIAL_VALUE) != last.get(TRIAL_BEST) or (
            batch.plan and batch.plan.saved.keys() & {"pruned", FAILED}
        )
        is_surplus = self._trials > allowed and has_lost and not self.logs.found
        self._is_output_late = bool(is_surplus)
        return self._is_output_late

    def has_later_logs(self, count: int) -> bool:
        """Whether the last of so many trainings is one after the present trial. Unread ones cut no printed trial."""
        return count > self.logs.index + 1 and not (self._is_read is False and self.may_be_cut)

    def forget_steps(self) -> None:
        self._is_output_late, self._trials = True, self._trials + 1
        self._step = self._first_step = None
        self.reported = ParsedBatch()

    def add(self, program: Program) -> None:
        kept = (each for each in self.programs if each.ended is None or each in self.trainers)
        self.programs = [*kept, program]
        self.logs.add(program)

    def _pids(self) -> list[int]:
        return [pid for each in self.programs if each.ended is None for pid in each.pids()]

    def name_logs(self, own_files: Sequence[str]) -> None:
        if sender := self.sender:
            self._is_read = self._is_read or (sender.receipt.reads_logs if sender.receipt else None)
            consoles = [*own_files, *(file for each in self.trainers for file in each.files)]
            sender.details.update(self.logs.details(consoles))  # One `update` keeps the fields together.

    @never_raise
    def report(self, news: float | None, own_files: Sequence[str]) -> None:
        """Send the last batch, where its logs are, and that the job printed something new at the time `news`."""
        if (sender := self.sender) is None:
            return
        self.name_logs(own_files)
        if news and news != self._news:
            self._news = news
            sender.add(Call(None, news, {}, "", (None, None)))
        batch, now, has_ended = self.batch, steady_time(), self.batch.end == "said"
        # Lines with no step may each be the last of a training, as Lightning's are in a file.
        self._is_output_late |= batch.unit == "line" and self.has_later_logs(len(self.logs.found))
        self._is_output_late &= not batch.restart
        if self.evidence or batch.step is None or self._is_output_late:
            return
        self.reported = batch
        if not self.trial.items() <= sender.about.config.items():
            sender.about = RunMetadata(sender.about.config | self.trial)
        if self._first_step is None:
            self._first_step = min((each.steps[0] for each in batch.series), default=None)
        if not (batch.series or batch.step != self._step or has_ended != sender.details.get("trained")):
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
        self._step, self.moved_at = batch.step, now
        sender.add(Call(batch.step, now, {}, "", (None, None)))

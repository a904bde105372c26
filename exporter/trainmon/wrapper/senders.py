"""Speaks for a command to the exporter: each training gets a sender, which reports its end."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from trainmon.client import identity
from trainmon.client.exporter_client import ExporterClient
from trainmon.client.sender import Sender
from trainmon.detect.outcome import Evidence, cause_of, outcome
from trainmon.jobs.command import name_of, settings_of
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.push_protocol import End, RunMetadata
from trainmon.model.run import run_name
from trainmon.sources.host.packages import with_versions
from trainmon.wrapper.front import Front, Orphan
from trainmon.wrapper.job import Job
from trainmon.wrapper.programs import Program
from trainmon.wrapper.stopping import FRONT_PID
from trainmon.wrapper.training import Training

EXIT_SECONDS = 4.5  # The exporter reads the job's logs to their end before it answers.
STOP_PUSH_SECONDS = 0.5
MAX_REPORTS = 8


class Result(NamedTuple):
    """How one training has ended."""

    end: End
    sender: Sender  # It knows the run's name, its settings, and whether the end was delivered.


class Senders:
    def __init__(self, command: Sequence[str], name: str | None, front: Front, *, announces: bool) -> None:
        """With `announces`, the caller tells the chats of an end that no exporter takes."""
        self._command, self._front, self._announces = command, front, announces
        self._first_name, self._named = run_name(name or name_of(command)), bool(name)
        self.name = self._first_name  # The job or the exporter may change it.
        self._about = RunMetadata(settings_of(command))
        self.present: list[Sender] = []  # These are of the present attempt.
        self._job: Job | None = None
        self._first_client, self._telling = "", threading.Lock()
        self._reports: list[threading.Thread] = []
        self._results: list[Result] = []  # These are yet to be explained.

    def connect(self, exporter: ExporterClient, on_unheard: Callable[[Result], None]) -> None:
        """`on_unheard` gets each end that the exporter has not taken."""
        self._exporter, self._on_unheard = exporter, on_unheard

    @property
    def job(self) -> dict[str, str]:
        """The exporter finds the command's runs by these."""
        return {"name": self.name, "command": self._first_client}

    @property
    def variables(self) -> dict[str, str]:
        """With these, a client in the job reports to the same run."""
        passed = {
            "RUN": self._first_name,
            "RUN_FIXED": "1" if self._named else "",
            "URL": self._exporter.url,
            "TOKEN": self._exporter.token,
        }
        passed |= {"PARENT": self._first_client, "PARENT_PIDS": f"{FRONT_PID} {os.getpid()}"}
        return {f"TRAINMON_{name}": value for name, value in passed.items() if value}

    def begin_attempt(self) -> Sender:
        self.present = []
        return self.add(None)

    def started(self, job: Job) -> None:
        self._job = job
        self._tell_front()

    def add(self, trainer: Program | None, started: float = 0.0) -> Sender:
        """The first speaks for the command, and each later one for a further trainer of its script."""
        name, orphan = self._first_name if trainer else self.name, self._front.orphan
        sender = Sender(self._exporter, name, launcher=True, process=None, rank=identity.rank())
        sender.about, sender.exit_seconds, sender.announces = self._about, EXIT_SECONDS, self._announces
        sender.details["lineage"] = [FRONT_PID, os.getpid()]
        command = trainer.command if trainer else self._command
        sender.details.update(script=identity.script_key(command), setup=identity.setup(self._command))
        if trainer:
            sender.about = RunMetadata(self._about.config | settings_of(command))
            gpus = self.present[0].details.get("gpus", [])
            sender.details.update(trainer.details, gpus=gpus, started=started)
        elif orphan and orphan.client:
            sender.take_over(orphan.client)
        if not trainer:
            self._first_client = orphan.first_client if orphan else sender.details["client"]
        if sender.details["client"] != self._first_client:
            sender.details["first_launcher"] = self._first_client
        self.present.append(sender)
        self._tell_front()
        sender.start()
        return sender

    def _tell_front(self) -> None:
        with self._telling:
            if self._job and self._job.pid not in self._job.statuses:
                client = next((each.details["client"] for each in self.present[::-1] if not each.closed), "")
                self._front.started(Orphan(self._job.pid, client, self._first_client, self._exporter.url))

    def announce_stop(self) -> None:
        """The exporter hears of a stop first, so that it takes no error of the dying ranks for a failure."""
        for sender in (each for each in self.present if not each.closed):
            sender.details["stopping"] = True
            sender.send_now(STOP_PUSH_SECONDS)

    def withdraw_stop(self) -> None:
        for sender in self.present:
            sender.details.pop("stopping", None)

    def wait_for_reports(self) -> None:
        for thread in self._reports:
            thread.join()

    def report_meanwhile(self, training: Training, seen: Evidence) -> None:
        """The script goes on, and must still be watched while the exporter reads this training's logs."""
        while len(self._reports) >= MAX_REPORTS:  # More at once would only keep each other waiting.
            self._reports.pop(0).join()
        self._reports.append(threading.Thread(target=self.report, args=(training, end_of(seen)), daemon=True))
        self._reports[-1].start()

    def report(self, training: Training, end: End) -> None:
        sender = training.sender
        assert sender
        own = (
            settings_of(training.trainers[0].command) if training.trainers and not training.is_shared else {}
        )
        sender.about = RunMetadata(training.settings | own | sender.about.config)
        end, is_correction = replace(end, is_followed=training.is_followed), sender.closed
        if not is_correction:
            sender.close(end)
        self._tell_front()
        sender.wait()
        if is_correction:
            sender.correct(end)
        if sender is self.present[-1] and sender.receipt:
            self.name = sender.receipt.run
        if sender.receipt and sender.receipt.diagnosis:
            end = replace(end, diagnosis=msgspec.convert(sender.receipt.diagnosis, Diagnosis))
        self._results.append(Result(end, sender))
        if not sender.delivered:
            self._on_unheard(Result(end, sender))

    def explain_ends(self, explain: Callable[[Result], None]) -> None:
        """Explain each cause once. While the job's output is still read, our words could pass for its own."""
        results, self._results = self._results, []
        is_sweep = any(each.end.is_followed for each in results)
        causes = {
            (diagnosis := each.end.diagnosis) and (diagnosis.cause, diagnosis.evidence): each
            for each in results
            if not is_sweep or each.end.outcome == "failed" or each.end.action
        }
        for result in causes.values():
            explain(result)


def end_of(seen: Evidence) -> End:
    verdict = outcome(seen)
    if verdict == "stopped":
        return End("ended", stopped_by=seen.stopped_by or "SIGINT")
    if verdict == "failed":
        return End("failed", diagnosis=with_versions(cause_of(seen)))
    if not seen.has_succeeded:  # The exporter knows its client and its logs too, so it decides.
        return End("finished" if verdict == "finished" else "ended", unknown=True)
    return End("finished" if verdict == "finished" else "ended", diagnosis=seen.error)

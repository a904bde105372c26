"""Runs a command until it is done, reports each attempt, and restarts what a restart can cure."""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from trainmon.client import identity
from trainmon.client.clock import steady_time
from trainmon.client.exporter_client import ExporterClient
from trainmon.client.gpus import own_gpus
from trainmon.client.sender import Sender
from trainmon.client.warn import never_raise
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Kind, Localized, join
from trainmon.model.host import ProcessRef
from trainmon.model.origin import NO_LOSS
from trainmon.model.push_protocol import MAX_LOG_DIRS, End, RunMetadata
from trainmon.model.run import run_name
from trainmon.sources.host.namespace import pid_space
from trainmon.wrapper.background import TRAINED_CPU_SECONDS, Background
from trainmon.wrapper.command import name_of, script_of, settings_of
from trainmon.wrapper.console import Console
from trainmon.wrapper.front import STOPPING, Front
from trainmon.wrapper.job import Job
from trainmon.wrapper.job_logs import JobLogs
from trainmon.wrapper.outcome import end_of, hides_a_crash, is_curable, is_shell, users_stop
from trainmon.wrapper.progress import Progress
from trainmon.wrapper.reader import Reader
from trainmon.wrapper.redirects import Redirects
from trainmon.wrapper.stopping import HangWatch, StopOn, StopRequest

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
PUSH_TIMEOUT = 1.0
EXIT_SECONDS = 4.5  # The exporter reads the job's logs to their end before it answers.
MAX_SEARCH_PAUSE = 60.0
MAX_RESTART_PAUSE = 60.0
NO_LOSS_SECONDS = 1800.0  # A Trainer at its defaults prints its first loss only at step 500.
LAST_BYTES = 1000  # So much of the output is searched for a sign of training.
SHORT_JOB_SECONDS = 10.0
ENDED_HANG = Localized("trainmon has ended the job, since it hung.", "任务已卡死，trainmon 已将其终止。")
UNREAD_LOGS = Localized(
    "Its logs are in {}, which a separate exporter reads only if it is below a --logdir.",
    "其日志位于 {}；独立运行的 exporter 只读取 --logdir 之下的日志。",
)
STOPPING_FOR = Localized("stopping the job, as --stop-on {} asks", "正在按 --stop-on {} 停止任务")


class Result(NamedTuple):
    status: int
    end: End
    sender: Sender  # It knows the run's name, its settings, and whether the end was delivered.


class Attempts:
    def __init__(
        self,
        command: Sequence[str],
        name: str | None,
        restarts: int,
        front: Front,
        *,
        announces: bool,
        language: str,
    ) -> None:
        """With `announces`, the caller tells the chats of an end that no exporter takes."""
        self._command, self._restarts, self._announces = command, restarts, announces
        self._front, self._language = front, language
        self._first_name, self._named = run_name(name or name_of(command)), bool(name)
        self._name = self._first_name  # The job or the exporter may change it.
        self._sender: Sender | None = None
        self._progress: Progress
        self._stop_on: StopOn
        self._stopped_for: Kind | None = None
        self._about = RunMetadata(settings_of(command))
        self._script = script_of(command) if is_shell(command) else ""  # It may be edited while it runs.
        self._job: Job | None = None
        self._stop_request: StopRequest | None = None
        self._hangs = HangWatch(language)
        # Loading may take any time, so the wait begins with the training.
        self._missing_loss_at: float | None = None
        self._stopping = threading.Event()

    @property
    def _received(self) -> int | None:
        return request.number if (request := self._stop_request) else None

    @property
    def _may_restart(self) -> bool:
        """Whoever has stopped or killed `trainmon run` does not expect the job back."""
        return self._front.present and not self._received

    @property
    def name(self) -> str:
        return self._name

    @property
    def interrupted(self) -> bool:
        return self._stopping.is_set()

    def on_signal(self, number: int) -> None:
        if number in STOPPING:
            self._stop_request = StopRequest(number, steady_time())
            self._stopping.set()
        elif number == signal.SIGCONT:
            self._hangs.on_waking()
        if self._job and self._sender and users_stop(number):
            threading.Thread(target=_stop, args=(self._job, self._sender, number), daemon=True).start()
        elif self._job:
            self._job.pass_signal(number)

    def run(
        self,
        exporter: ExporterClient,
        on_log_dir: Callable[[str], None],
        on_end: Callable[[Result], None],
        stop_on: StopOn,
    ) -> int:
        """Return the last exit status. Raise OSError if the command cannot be started."""
        self._stop_on = stop_on
        for restart in range(1, self._restarts + 2):
            last = restart > self._restarts
            result = self._attempt(exporter, on_log_dir, _action(restart, self._restarts), last=last)
            on_end(result)
            pause = min(2 ** (restart - 1), MAX_RESTART_PAUSE)
            if not result.end.restarts or self._stopping.wait(pause):
                break
        return result.status

    def _attempt(
        self,
        exporter: ExporterClient,
        on_log_dir: Callable[[str], None],
        action: Localized | None,
        *,
        last: bool,
    ) -> Result:
        sender = self._sender = Sender(
            exporter, self._name, launcher=True, process=None, rank=identity.rank()
        )
        sender.about, sender.exit_seconds, sender.announces = self._about, EXIT_SECONDS, self._announces
        sender.details.update(script=identity.script_key(self._command), setup=identity.setup(self._command))
        sender.start()
        sender.wait_for_receipt(PUSH_TIMEOUT)  # The job's own pushes should come second.
        console, config = Console(), self._about.config
        sender.console = console.masked_end
        self._progress, launched = Progress(console, sender), time.monotonic()
        logs, reader = JobLogs(self._command, config, console.recent), Reader(console)
        try:
            self._job = job = Job(self._command, self._environment(exporter, sender), reader)
        except OSError as error:
            sender.close(End("failed", diagnosis=Diagnosis("missing_file", evidence=str(error))))
            sender.wait()
            raise
        self._front.started(job.pid)
        if self._received:
            job.pass_signal(self._received)
        sender.details["process"] = ProcessRef(job.pid, pid_space())
        over = threading.Event()
        redirects = Redirects(job.output_files) if is_shell(self._command) else None
        # A search may meet a stuck disk, and the job's end must not wait for that.
        search = threading.Thread(
            target=_search, args=(logs, redirects, job, sender, on_log_dir, over), daemon=True
        )
        search.start()
        status = self._follow(job, job.wait, console, sender, end_a_hang=not last)
        if status is not None:
            self._front.ended(status)
        if status == 0 and not self._received:
            status = self._follow_background(job, console, sender)
        if kind := self._stopped_for:
            log.warning("%s", STOPPING_FOR.in_language(self._language).format(kind))
            sender.details["stopping"] = True
            sender.send_now(POLL_SECONDS)
            if kind != "stall":  # A job that hangs saves nothing.
                job.end_gently()
            job.end_all()
            job.drain()
            end = End("ended", stopped_by="SIGTERM", stopped_for=kind)
        elif status is None:
            end = End("ended", action=join(ENDED_HANG, action), restarts=True)
        else:
            job.drain()
            self._progress.report(last=True)
            end = end_of(status, console.diagnosis(succeeded=status == 0), self._received)
            if redirects and status == 0 and not self._received:
                end = self._hidden_crash(job, console, redirects, sender) or end
            if is_curable(end, status, console.recent()) and self._may_restart:
                end = replace(end, action=action, restarts=not last)
        over.set()
        search.join(PUSH_TIMEOUT)
        sender.about = RunMetadata(console.diagnoser.settings | config)
        sender.close(end)
        sender.wait()
        self._name = sender.receipt.run if sender.receipt else self._name
        reader.close()
        if (
            status == 0
            and self._missing_loss_at != math.inf
            and time.monotonic() > launched + SHORT_JOB_SECONDS
        ):
            self._mention_missing_loss(sender)
        if end.action or (self._restarts and self._front.present and end.outcome == "failed"):
            job.end_all()
            job.drain()
        return Result(1 if status is None else status, end, sender)

    def _hidden_crash(self, job: Job, console: Console, redirects: Redirects, sender: Sender) -> End | None:
        """Return the failure of a script's trainer, though the script has exited with 0."""
        outputs = [console]
        if not self._progress.has_curve:
            # A trainer that dies as it starts has no curve. It is told by there being no other training.
            did_little = job.exit is not None and job.exit.cpu_seconds < TRAINED_CPU_SECONDS
            trained = (sender.receipt and sender.receipt.step) or console.shows_progress()
            outputs += filter(None, [redirects.last_training(or_last_program=did_little and not trained)])
        for output in outputs:
            # The diagnosis is empty if the job went on after the error.
            if (
                hides_a_crash(self._command, output.recent(), self._script)
                and (logged := output.diagnosis()).cause != "none"
            ):
                return None if _has_client(sender) else End("failed", diagnosis=logged)
        return None

    def _environment(self, exporter: ExporterClient, sender: Sender) -> dict[str, str]:
        passed = {
            "RUN": self._first_name,
            "RUN_FIXED": "1" if self._named else "",
            "URL": exporter.url,
            "TOKEN": exporter.token,
        }
        passed["PARENT"] = sender.details["client"]
        ours = {f"TRAINMON_{name}": value for name, value in passed.items() if value}
        # Python would hold its lines back for as long as it takes to print 8 KiB.
        return {"PYTHONUNBUFFERED": "1", **os.environ, **ours}

    def _follow_background(self, job: Job, console: Console, sender: Sender) -> int | None:
        """Return the exit status of the trainer that the command has left, or 0 if there is none."""
        background = Background(job, console)
        while trainer := background.find_trainer():
            sender.details["process"] = ProcessRef(trainer, pid_space())
            if self._front.present:
                job.drain()
                self._front.leave(0)
            if (status := self._follow(job, background.wait, console, sender, end_a_hang=False)) != 0:
                return status
        return 0

    def _follow(
        self,
        job: Job,
        wait: Callable[[float], int | None],
        console: Console,
        sender: Sender,
        *,
        end_a_hang: bool,
    ) -> int | None:
        """Return the exit status, or None for a job that is to be ended."""
        looked = None
        while (status := wait(POLL_SECONDS)) is None:
            self._progress.report()
            printed, step = console.last_output, sender.receipt and sender.receipt.step
            if self._stop_request and self._stop_request.is_survived((printed, step), steady_time()):
                self._stop_request = None
                self._stopping.clear()
                sender.details.pop("stopping", None)
            if sender.receipt is None:
                continue
            self._name = sender.details["run"] = sender.receipt.run
            self._hangs.report(job, console, sender)
            if end_a_hang and self._may_restart and self._hangs.gives_up(sender):
                return None
            if sender.is_in_touch() and not self._received:
                self._stopped_for = self._stop_on.reason(
                    sender.receipt, hangs_for_good=lambda: self._hangs.gives_up(sender)
                )
                if self._stopped_for:
                    return None
            if self._missing_loss_at is None:
                if (
                    sender.receipt.step
                    or sender.details.get("log_dirs")
                    or (printed != looked and console.shows_progress(max(0, console.size - LAST_BYTES)))
                ):
                    self._missing_loss_at = time.monotonic() + NO_LOSS_SECONDS
                looked = printed
            elif time.monotonic() > self._missing_loss_at:
                self._mention_missing_loss(sender)
        return status

    def _mention_missing_loss(self, sender: Sender) -> None:
        self._missing_loss_at = math.inf
        if sender.receipt and not sender.receipt.has_loss:
            hints = [
                UNREAD_LOGS.in_language(self._language).format(each)
                for each in sender.details.get("log_dirs", ())[:1]
            ]
            log.warning("%s", " ".join([NO_LOSS.in_language(self._language), *hints]))


def _has_client(sender: Sender) -> bool:
    """A client knows better than the output, whose last traceback may be that of an earlier trial."""
    sender.send_now(PUSH_TIMEOUT)
    return bool(sender.receipt and sender.receipt.has_client)


def _stop(job: Job, sender: Sender, number: int) -> None:
    """The exporter hears of the stop first, so that it takes no error of the dying ranks for a failure."""
    sender.details["stopping"] = True
    sender.send_now(POLL_SECONDS)
    job.pass_signal(number)


@never_raise
def _search(
    logs: JobLogs,
    redirects: Redirects | None,
    job: Job,
    sender: Sender,
    on_log_dir: Callable[[str], None],
    over: threading.Event,
) -> None:
    sender.details["gpus"] = own_gpus()
    found: list[str] = []
    pause, last = POLL_SECONDS, False
    while not last:
        last = over.wait(pause)
        pause = min(1.2 * pause, MAX_SEARCH_PAUSE)
        processes = job.processes()
        if redirects:
            redirects.look(processes)
        jobs = logs.find(processes, job.pid)
        for directory in (each for directories in jobs for each in directories if each not in found):
            found.append(directory)
            on_log_dir(logs.folder_of(directory))
        if jobs:  # The command's run is its latest training. One `update` keeps the fields together.
            score, mode = logs.score
            sender.details.update(
                log_dirs=jobs[-1][:MAX_LOG_DIRS], job=str(len(jobs)), score=score, mode=mode
            )


def _action(restart: int, restarts: int) -> Localized | None:
    """Return what to say if this attempt ends in a way that a restart can cure."""
    if not restarts:
        return None
    if restart > restarts:
        return Localized(
            f"No restart is left ({restarts} of {restarts} used), so the job stays down.",
            f"自动重启次数已用完（共 {restarts} 次），任务不再重启。",
        )
    return Localized(
        f"Restarting the job ({restart} of {restarts}).",
        f"正在自动重启（第 {restart} 次，最多 {restarts} 次）。",
    )

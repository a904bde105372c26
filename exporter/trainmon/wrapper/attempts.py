"""Runs a command until it is done: it ends a job that is to be ended, and restarts what a restart can cure."""

import logging
import math
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from trainmon.client import identity
from trainmon.client.clock import steady_time
from trainmon.client.gpus import own_gpus
from trainmon.client.sender import Sender
from trainmon.client.warn import warn_once
from trainmon.detect.checkpoints import BEGAN_AGAIN
from trainmon.detect.console.causes import restart_can_cure
from trainmon.detect.console.known.lookup import KNOWN_ERRORS
from trainmon.detect.gpu_faults import is_cuda_error
from trainmon.detect.outcome import Evidence
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Kind, Localized, join
from trainmon.model.host import ProcessRef
from trainmon.model.origin import NO_LOSS
from trainmon.model.push_protocol import GUARD_EXIT_STATUS, End
from trainmon.sources.host.namespace import pid_space
from trainmon.wrapper.console import Console
from trainmon.wrapper.front import STOPPING, Front
from trainmon.wrapper.job import Job
from trainmon.wrapper.reader import Reader
from trainmon.wrapper.senders import Result, Senders, end_of
from trainmon.wrapper.stopping import HangWatch, StopOn, StopRequest, users_stop
from trainmon.wrapper.trainers import Trainers

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
PUSH_TIMEOUT = 1.0
MAX_RESTART_PAUSE = 60.0
GPU_POLLS, SILENT_DRIVER_SECONDS = 2, 120.0
NO_LOSS_SECONDS = 1800.0  # A Trainer at its defaults prints its first loss only at step 500.
LAST_BYTES = 1000  # So much of the output is searched for a sign of training.
SHORT_JOB_SECONDS = 10.0
# torchrun, DeepSpeed, Accelerate and Lightning exit with 1, and only print their worker's status.
WORKER_STATUS = re.compile(rb"(?i)(?:exitcode|return code|exit status|with code) *[:=]? *(\d{1,3})\b")
ENDED_HANG = Localized("trainmon has ended the job, since it hung.", "任务已卡死，trainmon 已将其终止。")
NOT_ON_THIS_GPU = Localized(
    "The job is not restarted, since its GPU has failed.", "GPU 已发生故障，因此不再重启任务。"
)
UNREAD_LOGS = Localized(
    "Its logs are in {}, which this exporter reads only if it is below a --logdir.",
    "其日志位于 {}；此 exporter 只读取 --logdir 之下的日志。",
)
STOPPING_FOR = Localized("stopping the job, as --stop-on {} asks", "正在按 --stop-on {} 停止任务")


class Attempts:
    def __init__(
        self, command: Sequence[str], senders: Senders, restarts: int, front: Front, language: str
    ) -> None:
        self._command, self.senders, self._restarts = command, senders, restarts
        self._front, self._language = front, language
        self._stop_on: StopOn
        self._stopped_for: Kind | None = None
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
    def interrupted(self) -> bool:
        return self._stopping.is_set()

    def on_signal(self, number: int) -> None:
        if number in STOPPING:
            self._stop_request = StopRequest(number, steady_time())
            self._stopping.set()
        elif number == signal.SIGCONT:
            self._hangs.on_waking()
        if self._job and users_stop(number):
            threading.Thread(target=_stop, args=(self._job, self.senders, number), daemon=True).start()
        elif self._job:
            self._job.pass_signal(number)

    def run(
        self, on_log_dir: Callable[[str], None], explain: Callable[[Result], None], stop_on: StopOn
    ) -> int:
        """Return the last exit status. Raise OSError if the command cannot be started."""
        self._stop_on = stop_on
        restarts = 0 if self._front.orphan else self._restarts  # It is not known how many are left.
        for restart in range(1, restarts + 2):
            status, again = self._attempt(on_log_dir, _action(restart, restarts), last=restart > restarts)
            self.senders.explain_ends(explain)
            if not again or self._stopping.wait(min(2 ** (restart - 1), MAX_RESTART_PAUSE)):
                break
        return status

    def _attempt(
        self, on_log_dir: Callable[[str], None], action: Localized | None, *, last: bool
    ) -> tuple[int, bool]:
        """Return the command's exit status, and whether it is to be started again."""
        senders, launched = self.senders, time.monotonic()
        job, sender = self._launch()
        trainers = Trainers(job, self._command, sender, senders.add, on_log_dir, senders.report_meanwhile)
        status = self._follow(job, trainers, lambda: job.poll() is None, end_a_hang=not last)
        if status == 0 and not self._received:
            status = self._follow_background(job, trainers)
        if kind := self._stopped_for:
            log.warning("%s", STOPPING_FOR.in_language(self._language).format(kind))
            senders.announce_stop()
            if kind != "stall":  # A job that hangs saves nothing.
                job.end_gently()
            job.end_all()
        trainers.is_stopping, again, has_failed = True, False, False
        found = trainers.conclude(status)
        senders.wait_for_reports()  # The last end that the exporter hears of speaks for the whole sweep.
        for training, seen in found:
            end = self._end_of(seen, status, action)
            if (
                training is found[-1][0]
                and self._may_restart
                and is_curable(end, seen, job.reader.console.recent())
            ):
                end = replace(end, action=action, restarts=not last)
            is_doubtful = end.restarts or (
                end.outcome == "failed" and end.diagnosis and is_cuda_error(end.diagnosis)
            )
            if is_doubtful and training.sender and self._has_failed_gpu(training.sender) and end.restarts:
                action = join(ENDED_HANG if status is None else None, NOT_ON_THIS_GPU)
                end = replace(end, action=action, restarts=False)
            again, has_failed = end.restarts, end.outcome == "failed"
            senders.report(training, end)
        job.reader.close()
        is_long = time.monotonic() > launched + SHORT_JOB_SECONDS
        if status == 0 and is_long and self._missing_loss_at != math.inf:
            self._mention_missing_loss(senders.present[-1])
        if status is None or (self._restarts and self._front.present and has_failed):
            job.end_all()
            job.drain()
        return 1 if status is None else status, again

    def _has_failed_gpu(self, sender: Sender) -> bool:
        """An XID may come after the crash that it explains, and much later from a driver that has stopped answering."""
        deadline, polls = time.monotonic() + SILENT_DRIVER_SECONDS, 0
        while (receipt := sender.receipt) and receipt.gpus in ("sound", "silent") and sender.is_in_touch():
            is_settled = receipt.gpus == "sound" and polls >= GPU_POLLS
            if is_settled or time.monotonic() > deadline or self._stopping.wait(receipt.interval):
                break
            sender.send_now(PUSH_TIMEOUT)
            polls = polls + 1 if receipt.gpus == "sound" else 0
        return bool(receipt and receipt.gpus == "failed")

    def _launch(self) -> tuple[Job, Sender]:
        sender, reader = self.senders.begin_attempt(), Reader(Console())
        sender.console = reader.console.masked_end
        sender.wait_for_receipt(PUSH_TIMEOUT)  # The job's own pushes should come second.
        try:
            job = self._job = Job(self._command, self._environment(), reader, self._front)
        except OSError as error:
            sender.close(End("failed", diagnosis=Diagnosis("missing_file", evidence=str(error))))
            sender.wait()
            raise
        self.senders.started(job)
        if self._received:
            job.pass_signal(self._received)
        sender.details["process"] = ProcessRef(job.pid, pid_space())
        # The driver may hang, and the job must not wait for it.
        threading.Thread(target=lambda: sender.details.update(gpus=own_gpus()), daemon=True).start()
        return job, sender

    def _end_of(self, seen: Evidence, status: int | None, action: Localized | None) -> End:
        if self._stopped_for:
            return End("ended", stopped_by="SIGTERM", stopped_for=self._stopped_for)
        if status is None:
            return End("ended", action=join(ENDED_HANG, action), restarts=True)
        return end_of(replace(seen, stopped_by=users_stop(self._received), received=self._received))

    def _environment(self) -> dict[str, str]:
        # Python would hold its lines back for as long as it takes to print 8 KiB.
        return {"PYTHONUNBUFFERED": "1", **os.environ, **self.senders.variables}

    def _follow_background(self, job: Job, trainers: Trainers) -> int | None:
        """Watch the trainers that the command has left. Return 0, or None if they are to be ended."""

        def goes_on() -> bool:
            if trainer := trainers.background_trainer():
                if trainers.open and not trainers.open[-1].trainers and (sender := trainers.open[-1].sender):
                    sender.details["process"] = trainer.process.ref
                if self._front.present:
                    job.drain()
                    self._front.leave(0)
            return bool(trainer) or trainers.may_go_on or (trainers.has_script and not self._front.present)

        return self._follow(job, trainers, goes_on, end_a_hang=False)

    def _follow(
        self, job: Job, trainers: Trainers, goes_on: Callable[[], bool], *, end_a_hang: bool
    ) -> int | None:
        """Return the exit status, or None for a job that is to be ended."""
        judged_at = time.monotonic()
        trainers.look()
        while goes_on():
            trainers.is_stopping = bool(self._received)
            trainers.wait()
            trainers.look()
            if time.monotonic() > judged_at + 0.9 * POLL_SECONDS and trainers.open:
                judged_at = time.monotonic()
                if self._is_to_be_ended(job, trainers, end_a_hang=end_a_hang):
                    return None
        trainers.look()
        return job.poll()

    def _is_to_be_ended(self, job: Job, trainers: Trainers, *, end_a_hang: bool) -> bool:
        # One trainer's trouble is no reason to end another that runs beside it.
        training, may_end = trainers.open[-1], not trainers.are_side_by_side
        sender, console = training.sender, training.console
        assert sender
        receipt = sender.receipt
        signs = console.last_output, receipt and receipt.step
        if self._stop_request and self._stop_request.is_survived(signs, steady_time()):
            self._stop_request = None
            self._stopping.clear()
            self.senders.withdraw_stop()
        if receipt is None:
            return False
        self.senders.name = sender.details["run"] = receipt.run
        self._hangs.report(job, console, sender, is_pausing=trainers.is_between_trials)
        if receipt.began_again and self._restarts:
            warn_once("began again", BEGAN_AGAIN.in_language(self._language))
        if may_end and end_a_hang and self._may_restart and self._hangs.gives_up(sender):
            return True
        if may_end and sender.is_in_touch() and not self._received:
            self._stopped_for = self._stop_on.reason(
                receipt, hangs_for_good=lambda: self._hangs.gives_up(sender)
            )
        if self._missing_loss_at is None:
            if (
                receipt.step
                or training.has_trained
                or console.shows_progress(max(0, console.size - LAST_BYTES))
            ):
                self._missing_loss_at = time.monotonic() + NO_LOSS_SECONDS
        elif time.monotonic() > self._missing_loss_at:
            self._mention_missing_loss(sender)
        return bool(self._stopped_for)

    def _mention_missing_loss(self, sender: Sender) -> None:
        """Only the first node says it, since a job of many nodes prints its loss there."""
        self._missing_loss_at = math.inf
        options = dict(identity.options_of(self._command))
        node = options.get("node_rank") or options.get("machine_rank") or os.environ.get("NODE_RANK")
        is_first = node == "0" if node else identity.rank() == 0
        if is_first and sender.receipt and not sender.receipt.has_loss:
            hints = [
                UNREAD_LOGS.in_language(self._language).format(each)
                for each in (*sender.details.get("log_dirs", ()), *sender.details.get("nearby_dirs", ()))
                if not (os.path.isfile(each) or sender.receipt.reads_logs)
            ][:1]
            log.warning("%s", " ".join([NO_LOSS.in_language(self._language), *hints]))


def is_curable(end: End, seen: Evidence, output: bytes) -> bool:
    """Whether a restart may help. `output` is the end of what the job printed."""
    if end.outcome != "failed" or end.diagnosis is None or seen.signal_number == signal.SIGPIPE:
        return False  # After SIGPIPE, our output has no reader any more.
    # The guard has saved a checkpoint, and a new process starts without what had piled up.
    by_the_guard = GUARD_EXIT_STATUS in (seen.exit_status, *map(int, WORKER_STATUS.findall(output)))
    known = KNOWN_ERRORS.get(end.diagnosis.known_error)
    return by_the_guard or (known.restart_cures if known else restart_can_cure(end.diagnosis.cause))


def _stop(job: Job, senders: Senders, number: int) -> None:
    senders.announce_stop()
    job.pass_signal(number)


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

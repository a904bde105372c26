"""When the wrapper ends a job: for `--stop-on`, for a hang, or at its user's signal."""

import contextlib
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sysconfig
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass

import psutil

from trainmon.client.sender import Sender
from trainmon.model.finding import KINDS, Kind, Localized
from trainmon.model.push_protocol import MAX_TEXT_LENGTH, PushResponse
from trainmon.model.run import StopSignal
from trainmon.model.secrets import mask
from trainmon.sources.host.jobs import is_scheduled
from trainmon.sources.host.processes import ActivityMeter
from trainmon.wrapper.console import Console
from trainmon.wrapper.job import Job

MAX_RANKS = 16
MAX_FRAMES = 8
TIMEOUT = 10
# A loader's worker that waits for its next batch's indices says nothing of a hang.
# Nor does a pool's, the compiler's or the resource tracker.
IDLE_WORKER = re.compile(
    r"  get \(\S*queues\.py:\d+\)\n  (?:_worker_loop|worker|_process_worker) |resource_tracker\.py|compile_worker/"
)


def stacks_of(processes: Iterable[psutil.Process]) -> str:
    program = shutil.which("py-spy") or shutil.which("py-spy", path=sysconfig.get_path("scripts"))
    if program is None:
        return ""
    by_stack: dict[str, list[str]] = {}  # Ranks with the same stack are shown together.
    for name, pid in _ranks(processes)[:MAX_RANKS]:
        if not IDLE_WORKER.search(stack := _stack(program, pid)):
            by_stack.setdefault(stack, []).append(name)
    rare_first = sorted(by_stack.items(), key=lambda each: len(each[1]))
    return mask("\n".join(f"{', '.join(names)}:\n{stack}" for stack, names in rare_first))


def _ranks(processes: Iterable[psutil.Process]) -> list[tuple[str, int]]:
    """Find each rank's process. Parents come first, so a rank is seen before its DataLoader's workers."""
    ranks: dict[str, int] = {}
    others = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if "python" in os.path.basename(process.exe()):
                if rank := process.environ().get("RANK"):
                    ranks.setdefault(f"rank {rank}", process.pid)
                others.append((f"process {process.pid}", process.pid))
    return list(ranks.items()) or others


def _stack(program: str, pid: int) -> str:
    # Do not pause the process: if py-spy were killed, it would stay paused.
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=TIMEOUT
        )
        if done.returncode:
            return f"  py-spy: {done.stderr.strip().partition(chr(10))[0]}"
        main = min(json.loads(done.stdout), key=lambda thread: thread["thread_name"] != "MainThread")
    except (OSError, subprocess.TimeoutExpired, ValueError) as error:
        return f"  py-spy: {error}"
    return "\n".join(
        f"  {each['name']} ({each['short_filename']}:{each['line']})" for each in main["frames"][:MAX_FRAMES]
    )


FRONT_PID, FRONT_PARENT = os.getpid(), os.getppid()  # This is imported before the watcher is forked.
STOPPABLE: tuple[Kind, ...] = tuple(kind for kind in KINDS if kind != "failure")
# As a warning, these concern only the evaluation, or are still far from doing harm.
ONLY_IF_CRITICAL = (
    "non_finite",
    "divergence",
    "collapse",
    "memory_growth",
    "disk_filling",
    "guard",
    "custom",
)


def users_stop(number: int | None) -> StopSignal | None:
    """Return the signal's name, if it was the user who sent it to us. A scheduler's SIGTERM is a preemption."""
    if number == signal.SIGINT:
        return "SIGINT"
    in_a_pod = FRONT_PARENT == 1 and "KUBERNETES_SERVICE_HOST" in os.environ
    scheduled = FRONT_PID == 1 or in_a_pod or is_scheduled()
    return "SIGTERM" if number == signal.SIGTERM and not scheduled else None


class StopOn:
    def __init__(self, kinds: Collection[Kind], announce: Callable[[Kind], Future[None]]) -> None:
        """`announce` is done once the finding's message has left."""
        self.kinds, self._announce = kinds, announce
        self._messages: dict[Kind, Future[None]] = {}

    def reason(self, receipt: PushResponse, *, hangs_for_good: Callable[[], bool]) -> Kind | None:
        """A finding that clears while its message is on the way ends nothing."""
        standing = [
            kind
            for kind, severity in receipt.findings.items()
            if kind in self.kinds and (severity == "critical" or kind not in ONLY_IF_CRITICAL)
        ]
        for kind in self._messages.keys() - standing:
            self._messages[kind].cancel()
        self._messages = {kind: self._messages.get(kind) or self._announce(kind) for kind in standing}
        told = (kind for kind, message in self._messages.items() if message.done())
        # Killing takes more evidence of a hang than alerting does.
        return next((kind for kind in told if kind != "stall" or hangs_for_good()), None)


SURVIVAL_SECONDS = 10.0
# A longer silence counts as this, since a job that saves and leaves prints at both ends.
MAX_GAP_SECONDS = 3.0


@dataclass
class StopRequest:
    number: int
    changed_at: float  # At first this is the time of the signal.
    active_seconds: float = 0.0
    signs: object = None

    def is_survived(self, signs: object, now: float) -> bool:
        """`signs` changes whenever the job prints or makes a step."""
        if self.signs is not None and signs != self.signs:
            self.active_seconds += min(now - self.changed_at, MAX_GAP_SECONDS)
            self.changed_at = now
        self.signs = signs
        return self.active_seconds > SURVIVAL_SECONDS


log = logging.getLogger(__name__)

WAKING_SECONDS = 120.0  # A job that was suspended, as by Ctrl-Z, looks hung until its next step.
MEASURE_SECONDS = 1.0
PATIENCE_FACTOR = 4  # A job that stops at the same step again may only need longer there.
STUCK_SHARE = 0.25  # It must show no work for this share of its silence, so that a lull proves nothing.
NO_PROGRESS = Localized("{} has stopped making progress", "{} 已没有进展")


class HangWatch:
    """It lasts over all attempts."""

    def __init__(self, language: str) -> None:
        self._language = language
        self._patience: dict[int | None, float] = {}  # Keyed by the step at which an attempt was ended.
        self._awake_at = self._measured_at = 0.0
        self._meter = ActivityMeter()
        self._worked_at = self._quiet_since = 0.0

    def on_waking(self) -> None:
        self._awake_at = time.monotonic() + WAKING_SECONDS

    def report(self, job: Job, console: Console, sender: Sender, *, is_pausing: bool) -> None:
        receipt, details, now = sender.receipt, sender.details, time.monotonic()
        # Under a flood, a write is nearly always under way, but then the job is not quiet.
        details["working"] = bool((job.blocked or is_pausing) and receipt and receipt.quiet)
        if not (receipt and receipt.quiet):
            self._meter, self._quiet_since, details["activity"] = ActivityMeter(), now, None
        elif now >= self._measured_at + MEASURE_SECONDS:
            pids = frozenset(each.pid for each in job.processes())
            self._measured_at, details["activity"] = now, self._meter.measure(pids)
        if not (receipt and receipt.stuck):
            self._worked_at = now
        if not (receipt and receipt.state == "stalled" and now > self._awake_at):
            details.pop("stacks", None)
        elif "stacks" not in details:
            evidence = error.evidence if (error := console.error()) else console.notice()
            stacks = "\n".join(filter(None, (evidence, stacks_of(job.processes()))))
            details["stacks"] = stacks[:MAX_TEXT_LENGTH]
            log.warning(
                "%s%s", NO_PROGRESS.in_language(self._language).format(receipt.run), stacks and f":\n{stacks}"
            )

    def gives_up(self, sender: Sender) -> bool:
        """Whether the job is to be ended now. If so, the next attempt gets longer at this step."""
        receipt, now = sender.receipt, time.monotonic()
        if receipt is None or not sender.is_in_touch() or "stacks" not in sender.details:
            return False
        patience = self._patience.get(receipt.step, 1.0)
        if receipt.stuck < patience or now - self._worked_at < STUCK_SHARE * (now - self._quiet_since):
            return False
        self._patience[receipt.step] = PATIENCE_FACTOR * patience
        return True

"""How a training has ended. One table decides, for `trainmon run` and the exporter alike, and the docs show it."""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from trainmon.detect.gpu_faults import with_gpu_facts
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.gpu import CardFault, GpuRoom
from trainmon.model.logs import EndProof
from trainmon.model.push_protocol import GUARD_EXIT_STATUS
from trainmon.model.run import Outcome, StopSignal

SHELL_SIGNALS = 128  # A shell exits with this, plus the number of the signal that ended its command.

Verdict = Outcome | Literal["stopped", "stalled"]
# "overdue": no progress came in time. "gone": its processes have exited. "left": its script has gone on without it.
Quiet = Literal["overdue", "gone", "left"]


@dataclass(frozen=True)
class Evidence:
    stopped_by: StopSignal | None = None
    said: Outcome | None = None  # A client, a tracker or `trainmon run` has reported this.
    exit_status: int | None = None  # It is the trainer's own, and negative for a signal.
    # The status may be that of a program that only started the trainer, or read its output.
    indirect: bool = False
    received: int | None = None  # A scheduler or a closed terminal has sent this signal.
    error: Diagnosis | None = None  # Its output ends in this.
    end: EndProof | None = None
    step: int | None = None
    total: int | None = None
    stride: int = 1
    quiet: Quiet | None = None
    supervised: bool = False  # A client or `trainmon run` is to report the end, and has not done so.
    fault: CardFault | None = None  # One of its GPUs has failed around the time of its last step.
    room: GpuRoom | None = None

    @property
    def signal_number(self) -> int | None:
        status = self.exit_status or 0
        number = -status if status < 0 else status - SHELL_SIGNALS
        return number if number in set(signal.Signals) else None

    @property
    def is_at_total(self) -> bool:
        reached = self.step is not None and self.total is not None and self.step >= self.total
        return reached or self.end in ("reached", "planned")

    @property
    def owes_steps(self) -> bool:
        return self.total is not None and self.end is None and not is_near(self.step, self.total, self.stride)

    @property
    def has_succeeded(self) -> bool:
        """`python sweep.py` exits with 0 though its child was killed, so the output must not speak against that."""
        is_doubtful = self.indirect and (self.owes_steps or (self.error and not self.is_at_total))
        return self.exit_status == 0 and not is_doubtful


class Row(NamedTuple):
    words: str
    holds: Callable[[Evidence], object]
    verdict: Verdict


TABLE = (
    Row(
        "You stopped it, or its output ends in `KeyboardInterrupt`",
        lambda seen: seen.stopped_by or seen.signal_number == signal.SIGINT,
        "stopped",
    ),
    Row("It reported a failure", lambda seen: seen.said == "failed", "failed"),
    Row("The trainer exited with an error, or was killed", lambda seen: seen.exit_status, "failed"),
    Row(
        "It exited with 0 after a scheduler's signal",
        lambda seen: (
            seen.exit_status == 0 and (seen.received or (seen.error and seen.error.cause == "preempted"))
        ),
        "ended",
    ),
    Row("The trainer exited with 0", lambda seen: seen.has_succeeded, "finished"),
    Row("It reported a finish", lambda seen: seen.said == "finished", "finished"),
    Row("Its output ends in an error", lambda seen: seen.error, "failed"),
    Row("It reported an end, and no outcome", lambda seen: seen.said == "ended", "ended"),
    Row(
        "Its client owes a report, and its process is gone",
        lambda seen: seen.supervised and seen.quiet in ("gone", "left"),
        "failed",
    ),
    Row(
        "Its client or `trainmon run` owes a report, and it is silent",
        lambda seen: seen.supervised and seen.quiet,
        "stalled",
    ),
    Row(
        "Its log holds the framework's own end, as after early stopping",
        lambda seen: seen.end == "said" and not seen.supervised,
        "finished",
    ),
    Row(
        "It is silent or gone, and has reached its total",
        lambda seen: seen.quiet and seen.is_at_total,
        "finished",
    ),
    Row(
        "Its script has gone on or exited, and its own exit status is unknown",
        lambda seen: seen.quiet == "left" or seen.exit_status == 0,
        "ended",
    ),
    Row("It is silent or gone, and owes more steps", lambda seen: seen.quiet and seen.owes_steps, "stalled"),
    Row("It is silent or gone, near its total or with none", lambda seen: seen.quiet, "ended"),
)


def outcome(seen: Evidence) -> Verdict | None:
    """The first row that holds decides. Return None while the job may be going on."""
    return next((row.verdict for row in TABLE if row.holds(seen)), None)


def is_near(step: int | None, total: int | None, stride: int) -> bool:
    """Steps may count from 0, and the last one is logged only if the interval fits."""
    return step is not None and total is not None and total - step < max(2, stride)


def cause_of(seen: Evidence) -> Diagnosis:
    return with_gpu_facts(_own_cause(seen), seen.fault, seen.room)


def _own_cause(seen: Evidence) -> Diagnosis:
    """Prefer the error in the output to the exit status, except that a NaN loss cannot explain a signal."""
    if seen.exit_status == GUARD_EXIT_STATUS:
        return Diagnosis("cuda_oom", evidence="the memory guard stopped the job")
    is_killed_in_nan = seen.error and seen.error.cause == "nan_loss" and seen.signal_number
    if (seen.error and not is_killed_in_nan) or not seen.exit_status:
        return seen.error or Diagnosis()
    if (number := seen.received or seen.signal_number) is None:
        return Diagnosis(evidence=f"exit status {seen.exit_status}")
    evidence = f"ended by {signal.Signals(number).name}"
    if number == signal.SIGKILL:
        return Diagnosis("host_oom", evidence=evidence)
    return Diagnosis("preempted" if number in (signal.SIGTERM, signal.SIGHUP) else "none", evidence=evidence)

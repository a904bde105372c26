"""What a job's exit means."""

import signal

from trainmon.client.guard.guard import GUARD_EXIT_STATUS
from trainmon.client.guard.words import STOPPED
from trainmon.detect.console.causes import restart_can_cure
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.push_protocol import End

SHELL_SIGNALS = 128  # a shell exits with this, plus the number of the signal that ended its command


def end_of(status: int, logged: Diagnosis, told: int | None) -> End:
    """`told` is the signal by which we were asked to stop, if any."""
    number = -status if status < 0 else status - SHELL_SIGNALS
    if signal.SIGINT in (told, number):
        return End("ended")
    if status == 0:
        return End("ended" if told else "finished")  # it may have saved and left early
    if status == GUARD_EXIT_STATUS:
        return End("failed", diagnosis=Diagnosis("cuda_oom", evidence="the memory guard stopped the job"))
    if logged.cause != "none":
        return End("failed", diagnosis=logged)
    number = told or number
    if number not in set(signal.Signals):
        return End("failed", diagnosis=Diagnosis(evidence=f"exit status {status}"))
    evidence = f"ended by {signal.Signals(number).name}"
    if number == signal.SIGKILL:
        return End("failed", diagnosis=Diagnosis("host_oom", evidence=evidence))
    stopped = number in (signal.SIGTERM, signal.SIGHUP)
    return End("failed", diagnosis=Diagnosis("preempted" if stopped else "none", evidence=evidence))


def is_curable(end: End, status: int) -> bool:
    if end.outcome != "failed" or end.diagnosis is None:
        return False
    if status in (-signal.SIGPIPE, SHELL_SIGNALS + signal.SIGPIPE):
        return False  # our output has no reader any more
    # The guard has saved a checkpoint, and a new process starts without what had piled up.
    # Under a launcher such as torchrun its exit status is lost, and only its words are left.
    by_the_guard = status == GUARD_EXIT_STATUS or STOPPED.en in end.diagnosis.evidence
    return by_the_guard or restart_can_cure(end.diagnosis.cause)

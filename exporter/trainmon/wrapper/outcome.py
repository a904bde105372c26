"""What a job's exit means."""

import os
import re
import signal
from collections.abc import Sequence

from trainmon.client.guard.guard import GUARD_EXIT_STATUS
from trainmon.detect.console.causes import restart_can_cure
from trainmon.detect.console.known.lookup import KNOWN_ERRORS
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.push_protocol import End
from trainmon.model.run import StopSignal

SHELL_SIGNALS = 128  # A shell exits with this, plus the number of the signal that ended its command.
SCHEDULER_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
FRONT_PID, FRONT_PARENT = os.getpid(), os.getppid()  # This is imported before the watcher is forked.
# torchrun, DeepSpeed, Accelerate and Lightning exit with 1, and only print their worker's status.
WORKER_STATUS = re.compile(rb"(?i)(?:exitcode|return code|exit status|with code) *[:=]? *(\d{1,3})\b")
SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
MAX_LINES_AFTER = 12  # The rest of an error's message, and a script's last words, may follow it.
TRACEBACK = b"Traceback (most recent call last)"
_TOP_FRAME = re.compile(rb"in <module>")
_TOP_FILE = re.compile(rb'[/"]([^/"\n]+?)(?:/__main__)?(?:\.py)?", line \d+, in <module>')
# With `|| exit`, the script does not go on, and so only a pipe can have hidden the status.
_FALLBACK = re.compile(r"\|\|(?!.*\bexit\b)")
# These are frames and their source, and the reports that launchers and trackers print as they exit.
_FRAME_OR_REPORT = re.compile(rb"(?:\[\w+\]:)?(?:\s\s|\s*$|[-=]{9}|wandb:|swanlab:)")


def users_stop(number: int | None) -> StopSignal | None:
    """Return the signal's name, if it was the user who sent it to us. A scheduler's SIGTERM is a preemption."""
    if number == signal.SIGINT:
        return "SIGINT"
    in_a_pod = FRONT_PARENT == 1 and "KUBERNETES_SERVICE_HOST" in os.environ
    scheduled = FRONT_PID == 1 or in_a_pod or any(name in os.environ for name in SCHEDULER_VARIABLES)
    return "SIGTERM" if number == signal.SIGTERM and not scheduled else None


def is_shell(command: Sequence[str]) -> bool:
    return os.path.basename(command[0]) in SHELLS or command[0].endswith(".sh")


def hides_a_crash(command: Sequence[str], output: bytes, script: str = "") -> bool:
    """Whether a shell that exited with 0 did so for `tee` or the like, after an exception had ended its trainer."""
    if not is_shell(command) or any("||" in word for word in command):  # The user expects that failure.
        return False
    lines = script.replace("\\\n", " ").splitlines()
    if any(is_error_of(line.split("||")[0].split(), output) for line in lines if _FALLBACK.search(line)):
        return False
    _, heading, rest = output.rpartition(TRACEBACK)
    # A launcher's own traceback comes last, and begins at its top level too.
    after = [line for line in rest.splitlines()[1:] if not _FRAME_OR_REPORT.match(line)]
    return bool(heading and _TOP_FRAME.search(rest)) and len(after) <= MAX_LINES_AFTER


def is_error_of(command: Sequence[str], output: bytes) -> bool:
    """Whether the last traceback begins in a file or a module that the command names."""
    top = _TOP_FILE.search(output.rpartition(TRACEBACK)[2])
    if top is None:
        return False
    name = re.escape(os.fsdecode(top[1]))
    return any(re.search(rf"(?:^|[/.\"']){name}(?:\.py)?[\"']?$", word) for word in command)


def end_of(status: int, logged: Diagnosis, received: int | None) -> End:
    """`received` is the signal by which we were asked to stop, if any."""
    number = -status if status < 0 else status - SHELL_SIGNALS
    if stopped_by := users_stop(signal.SIGINT if number == signal.SIGINT else received):
        return End("ended", stopped_by=stopped_by)
    if status == 0:  # After a signal it may have saved and left early, as Lightning does.
        early = received or logged.cause == "preempted"
        return End("ended" if early else "finished", diagnosis=logged if logged.cause != "none" else None)
    if status == GUARD_EXIT_STATUS:
        return End("failed", diagnosis=Diagnosis("cuda_oom", evidence="the memory guard stopped the job"))
    if logged.cause != "none":
        return End("failed", diagnosis=logged)
    number = received or number
    if number not in set(signal.Signals):
        return End("failed", diagnosis=Diagnosis(evidence=f"exit status {status}"))
    evidence = f"ended by {signal.Signals(number).name}"
    if number == signal.SIGKILL:
        return End("failed", diagnosis=Diagnosis("host_oom", evidence=evidence))
    stopped = number in (signal.SIGTERM, signal.SIGHUP)
    return End("failed", diagnosis=Diagnosis("preempted" if stopped else "none", evidence=evidence))


def is_curable(end: End, status: int, output: bytes) -> bool:
    """Whether a restart may help. `output` is the end of what the job printed."""
    if end.outcome != "failed" or end.diagnosis is None:
        return False
    if status in (-signal.SIGPIPE, SHELL_SIGNALS + signal.SIGPIPE):
        return False  # Our output has no reader any more.
    # The guard has saved a checkpoint, and a new process starts without what had piled up.
    by_the_guard = GUARD_EXIT_STATUS in (status, *map(int, WORKER_STATUS.findall(output)))
    known = KNOWN_ERRORS.get(end.diagnosis.known_error)
    return by_the_guard or (known.restart_cures if known else restart_can_cure(end.diagnosis.cause))

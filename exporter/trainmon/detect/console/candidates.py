"""The rules that choose the cause between two errors in a log."""

import re
from typing import NamedTuple

from trainmon.detect.console.causes import DECLARATIONS, SYMPTOMS
from trainmon.detect.console.patterns import Weight
from trainmon.model.diagnosis import Cause

# These exceptions only wrap another, which is printed below them.
_WRAPPER = re.compile(
    r"Caught \w+ in |RayTaskError|ProcessRaisedException|root error|TrainingFailedError|Graph execution|TorchScript interpreter"
    r"|CheckpointException|ACL stream synchronize|Inner error is reported|NPU error|(?:[Ee]rror|Exception|NotMet):$"
)
_REFUSED = re.compile(r"can't open file|: command not found|\.py: error: |: No module named [^']")
_ABOUT_GPUS = re.compile(r"(?i)cuda|gpu|nccl|cudnn|bf16")
# A scheduler or the kernel can report these causes after the signal that they explain.
_REASONS_FOR_SIGNALS = ("preempted", "host_oom", "shared_memory", "disk_full", "gpu_hardware")


class Candidate(NamedTuple):
    cause: Cause
    weight: Weight
    rank: int | None
    text: str
    position: int = 0  # The caller numbers the lines, to find the text around this one again.

    @property
    def is_definite(self) -> bool:
        return self.weight in ("message", "exception")

    @property
    def never_started(self) -> bool:
        """Return whether the command was refused before the program could run."""
        return bool(_REFUSED.search(self.text))

    @property
    def is_generic(self) -> bool:
        """Return whether it is an exception that matches no known cause."""
        return self.cause == "python_exception" and self.weight == "exception"


def is_wrapper(text: str) -> bool:
    return bool(_WRAPPER.search(text))


def replaces(new: Candidate, old: Candidate, same_error: bool) -> bool:
    """Return whether `new` replaces `old`, which stays unless it is a consequence or a vaguer form of `new`.

    `same_error` says that `new` is in the old one's message, or in an exception chained to it.
    """
    if new.weight in ("stop_signal", "exit_code"):
        return False
    if old.weight == "exit_code":
        return True
    if old.weight in ("fatal_signal", "stop_signal"):
        return new.is_definite and new.cause in _REASONS_FOR_SIGNALS
    same_process = None in (new.rank, old.rank) or new.rank == old.rank
    if old.weight == "secondary":
        return new.weight != "secondary" and (new.cause not in SYMPTOMS or (same_error and same_process))
    if same_process and is_wrapper(old.text) and (old.is_generic or (new.is_definite and not new.is_generic)):
        return new.cause not in (*SYMPTOMS, "preempted") or (same_error and new.rank in (None, old.rank))
    if same_process and same_error and old.is_generic:
        return new.cause not in (*SYMPTOMS, "python_exception", "preempted")
    return new.is_definite and old.cause in DECLARATIONS[new.cause].explains


def repeats(new: Candidate, old: Candidate, same_error: bool) -> bool:
    """Return whether the new candidate repeats the old error, perhaps with its rank."""
    if "unhandled cuda error" in new.text:  # NCCL raises this after its own warning, which names no rank.
        return "NCCL WARN" in old.text
    return new.cause == old.cause and (old.cause != "python_exception" or same_error)


def warning_explains(warning: Candidate, failure: Candidate) -> bool:
    if warning.cause == "driver_mismatch":
        return failure.is_generic and bool(_ABOUT_GPUS.search(failure.text))
    return failure.weight == "exit_code"

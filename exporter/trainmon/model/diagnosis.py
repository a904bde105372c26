"""Why a job failed."""

from dataclasses import dataclass
from typing import Literal, get_args

from trainmon.model.finding import Localized
from trainmon.model.gpu import CardFault, GpuRoom

Cause = Literal[
    "cuda_oom",
    "host_oom",
    "shared_memory",
    "disk_full",
    "nccl_timeout",
    "nccl_network",
    "cuda_illegal_access",
    "cuda_assert",
    "gpu_hardware",
    "driver_mismatch",
    "nan_loss",
    "rendezvous",
    "ddp_mismatch",
    "missing_file",
    "checkpoint_corrupt",
    "preempted",
    "python_exception",
    "none",
]
CAUSES: tuple[Cause, ...] = get_args(Cause)
MAX_WHERE_LENGTH = 200
MAX_TRACEBACK_LENGTH = 8000
MAX_KNOWN_ERROR_LENGTH = 64


@dataclass(frozen=True)
class Library:
    name: str
    # The error was raised in the installed package, in a clone of it, or in a method that overrides one of its own.
    part: Literal["inside", "checkout", "override"]


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause = "none"
    rank: int | None = None
    evidence: str = ""  # It is one line of the log, with its secrets masked.
    where: str = ""  # It is the last frame in the user's code: "train.py:41 in main".
    traceback: str = ""  # It is masked, and only the end of a long one is kept.
    known_error: str = ""  # It is a key in `detect/console/known/`. An unknown one is ignored.
    library: Library | None = None
    versions: tuple[Localized, ...] = ()  # Each names a requirement that a package in the traceback breaks.
    # Only the exporter knows these.
    fault: CardFault | None = None
    room: GpuRoom | None = None

"""Which rank of which job this process is."""

import hashlib
import os
import socket
import sys
from pathlib import Path
from typing import Any

from trainmon.model.run import run_name

# The launcher nearest to the process comes first: torchrun under srun overrules Slurm.
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PADDLE_TRAINER_ID", "SLURM_PROCID")
LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
JOB_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "MASTER_ADDR",
    "MASTER_PORT",
    "PMIX_NAMESPACE",
    "PADDLE_TRAINER_ENDPOINTS",
)


def distributed() -> Any:
    """`torch.distributed`, if the job has set it up."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def rank() -> int:
    if group := distributed():
        return int(group.get_rank())
    return _number(RANK_VARIABLES) or 0


def local_rank() -> int | None:
    return _number(LOCAL_RANK_VARIABLES)


def name_of_run(given: object, fallback: str = "") -> str:
    """`trainmon run --name` beats the code, which beats TRAINMON_RUN."""
    passed = os.environ.get("TRAINMON_RUN")
    names = (os.environ.get("TRAINMON_RUN_FIXED") and passed, given, passed, fallback)
    return next((name for each in names if each and (name := run_name(str(each)))), "") or _default_name()


def _default_name() -> str:
    """The same on every rank, and different for two jobs that run one script."""
    script = Path(sys.argv[0]).stem.strip("-_") if sys.argv else ""
    job = [os.environ.get(name, "") for name in JOB_VARIABLES]
    if not any(job):
        job = [socket.gethostname(), str(os.getppid() if distributed() else os.getpid())]
    mark = os.environ.get("SLURM_JOB_ID") or hashlib.sha256(ascii(job).encode()).hexdigest()[:6]
    return run_name(f"{script or 'run'}-{mark}")


def _number(variables: tuple[str, ...]) -> int | None:
    return next((int(value) for name in variables if (value := os.environ.get(name, "")).isdecimal()), None)

"""Which rank of which job this process is."""

import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainmon.client.default_names import default_name, options_of, short_hash
from trainmon.client.git import commit_of
from trainmon.model.run import GIT_COMMIT, is_passing, run_name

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
SIZE_VARIABLES = (
    "WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "PADDLE_TRAINERS_NUM",
    "SLURM_STEP_NUM_TASKS",
)

LIBRARIES = ("torch", "transformers", "lightning", "deepspeed", "flash_attn")
SPEED_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_LAUNCH_BLOCKING",
    "OMP_NUM_THREADS",
    "NCCL_P2P_DISABLE",
    "NCCL_IB_DISABLE",
)

_unnamed_runs = 0  # This process has begun so many.


def distributed() -> Any:
    """Return `torch.distributed`, if the job has set it up."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def rank() -> int:
    if group := distributed():
        return int(group.get_rank())
    return _number(RANK_VARIABLES) or 0


def world_size() -> int:
    if group := distributed():
        return int(group.get_world_size())
    return _number(SIZE_VARIABLES) or 1


def script_key(command: Sequence[str]) -> str:
    """Return what two launches of one training share, whatever they are called and wherever they write."""
    options = dict(options_of(command))
    passing = {value for key, value in options.items() if is_passing(key)}
    words = (word for word in command if word not in passing and not is_passing(word.partition("=")[0]))
    return short_hash([os.path.basename(word) if word.endswith(".py") else word for word in words])


def setup(command: Sequence[str]) -> dict[str, str]:
    """Return what may differ between two launches of a script, beside their settings."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in LIBRARIES}
    variables = {name: os.environ.get(name) for name in SPEED_VARIABLES}
    found = {"cores": cores, "Python": ".".join(map(str, sys.version_info[:3])), **versions, **variables}
    found[GIT_COMMIT] = commit_of(command)
    return {name: str(value)[:80] for name, value in found.items() if value}


def local_rank() -> int | None:
    return _number(LOCAL_RANK_VARIABLES)


def job_key() -> str:
    """Return what the ranks of one launch share, or "" outside a distributed job."""
    values = [os.environ.get(name, "") for name in JOB_VARIABLES]
    return short_hash(values) if any(values) else ""


def shares_arguments() -> bool:
    """Whether all ranks surely have this process's arguments. Only torchrun promises that."""
    return "TORCHELASTIC_RUN_ID" in os.environ or (_number(SIZE_VARIABLES) or 1) == 1


def name_of_run(given: object, fallback: str = "", *, resumed: bool = False) -> str:
    """`trainmon run --name` beats the code, which beats TRAINMON_RUN, which beats any default.

    Each further unnamed run of a process gets a number, unless it has `resumed` the one before.
    """
    global _unnamed_runs
    passed, fixed = os.environ.get("TRAINMON_RUN"), os.environ.get("TRAINMON_RUN_FIXED")
    is_default = "TRAINMON_PARENT" in os.environ and not fixed  # `trainmon run` has made it up.
    names = (fixed and passed, given, not is_default and passed, fallback)
    if chosen := next((name for each in names if each and (name := run_name(str(each)))), ""):
        return chosen
    if not (resumed and _unnamed_runs):
        _unnamed_runs += 1
    name = _default_name(run_name(passed or "") if is_default else "")
    return name if _unnamed_runs == 1 else f"{name}-{_unnamed_runs}"


def _default_name(wrappers: str) -> str:
    """Return a name that is the same on every rank, and different for two jobs that run one script."""
    script = Path(sys.argv[0]).stem.strip("-_") if sys.argv else ""
    if wrappers.startswith(f"{script}-"):
        return wrappers
    # A notebook's arguments are its kernel's, and say nothing of the training.
    arguments = sys.argv[1:] if shares_arguments() and not hasattr(sys, "ps1") else []
    launch = [os.environ.get(name, "") for name in JOB_VARIABLES]
    if wrappers:  # `trainmon run` has started a script that starts this one, perhaps several times.
        launch = [wrappers, *(word for word in arguments if "rank" not in word)]
    elif not any(launch):
        launch = [socket.gethostname(), str(os.getppid() if distributed() else os.getpid())]
    return default_name(script or "run", arguments, launch)


def _number(variables: tuple[str, ...]) -> int | None:
    return next((int(value) for name in variables if (value := os.environ.get(name, "")).isdecimal()), None)

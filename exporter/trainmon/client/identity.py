"""What a launch says of itself: its name, rank, job, versions and settings."""

import hashlib
import os
import re
import socket
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from trainmon.model.push_protocol import MAX_TEXT_LENGTH, RunMetadata
from trainmon.model.run import GIT_COMMIT, MAX_RUN_TAG_LENGTH, MAX_RUN_TAGS, is_passing, run_name
from trainmon.model.secrets import MASK, is_secret, safe_settings, safe_tag

MAX_SHOWN_OPTIONS = 3
OPTION = re.compile(r"(?:--)?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
# These differ between the processes or the launches of one job.
PER_PROCESS = re.compile(r"(?i)rank|port|addr|rdzv|host|(?<![a-z])(?:ip|resume)(?![a-z])")
# A name is a label that anyone can read, so it shows only numbers, and words under these keys.
WORD_KEYS = re.compile(r"model(?:_name)?(?:_or_path)?|arch|dataset|task|method|optim(?:izer)?|config|cfg")
SWEPT_KEYS = re.compile(r"lr|learning_rate|seed|fold|trial|.*batch_size|bs")
SHORT_KEYS = {"learning_rate": "lr", "model_name_or_path": "model", "per_device_train_batch_size": "bs"}
NUMBER = re.compile(r"\d{1,5}(?:\.\d{1,7})?(?:e-?\d{1,2})?")


def default_name(script: str, arguments: Sequence[str], launch: object) -> str:
    """`launch` tells two launches of one command apart, where no Slurm job does. It must be equal on all ranks."""
    if script == "ipykernel_launcher":
        script, arguments = PurePosixPath(os.environ.get("JPY_SESSION_NAME", "notebook")).stem, ()
    options = {key: value for key, value in options_of(arguments) if not PER_PROCESS.search(key)}
    if slurm_job := os.environ.get("SLURM_JOB_ID"):
        ignored = {value for key, value in options_of(arguments) if key not in options}
        words = [
            word
            for word in arguments
            if word not in ignored and not PER_PROCESS.search(word.partition("=")[0])
        ]
        mark = f"{short_hash(words)}-{slurm_job}" if words else slurm_job
    else:
        mark = short_hash(launch)
    return run_name("-".join([script, *_shown(options), mark]))


def options_of(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the keys and values of `--batch-size 32` and `batch_size=32`."""
    words = iter(zip(arguments, [*arguments[1:], "--"], strict=False))
    for word, following in words:
        if option := OPTION.fullmatch(word):
            takes_next = word.startswith("--") and not following.startswith("-")
            if value := option[2] or (following if takes_next else None):
                yield option[1].replace("-", "_"), value
            if takes_next and not option[2] and is_secret(option[1]):
                next(words)  # A password such as `a=1` would pass for an option of its own.


def short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:6]


def _shown(options: dict[str, str]) -> list[str]:
    """Choose the options that a sweep most likely varies: the usual ones, and then the last."""
    shown = {}
    for key, value in safe_settings(options).items():
        key, text = (
            key.rpartition(".")[2],
            re.sub(r"\.(?:ya?ml|json|toml|py)$", "", PurePosixPath(str(value)).name),
        )
        is_word = WORD_KEYS.fullmatch(key) and re.fullmatch(r"[\w.-]{1,32}", text)
        if value != MASK and len(key) <= 32 and (is_word or NUMBER.fullmatch(str(value))):
            shown[key] = f"{SHORT_KEYS.get(key, key)}={text}"
    usual = [key for key in shown if SWEPT_KEYS.fullmatch(key) or WORD_KEYS.fullmatch(key)]
    chosen = [*(key for key in shown if key not in usual), *usual][-MAX_SHOWN_OPTIONS:]
    return [text for key, text in shown.items() if key in chosen]


# The commit that a job's code is at. It is read from files, since a trainer should start no process for us.
COMMIT = re.compile(r"[0-9a-f]{40,64}")


def commit_of(command: Sequence[str]) -> str | None:
    """Look in the repository of the command's script, or else in that of the working directory."""
    scripts = [word for word in command if word.endswith((".py", ".sh")) and os.path.isfile(word)]
    with suppress(OSError, ValueError):
        for start in (*(Path(each).resolve().parent for each in scripts[:1]), Path.cwd()):
            if folder := next((each for each in (start, *start.parents) if (each / ".git").exists()), None):
                found = _head(folder / ".git")
                return found if COMMIT.fullmatch(found) else None
    return None


def _head(own: Path) -> str:
    if own.is_file():  # A worktree or a submodule names its real directory.
        own = own.parent / _text(own).removeprefix("gitdir: ")
    head = _text(own / "HEAD")
    if not head.startswith("ref: "):
        return head
    branch = head.removeprefix("ref: ")
    shared = own / _text(own / "commondir") if (own / "commondir").exists() else own
    if (shared / branch).exists():
        return _text(shared / branch)
    packed = (line.partition(" ") for line in _text(shared / "packed-refs").splitlines())
    return next((commit for commit, _, name in packed if name == branch), "")


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8").strip()


def amended(
    about: RunMetadata, config: Any, tags: Iterable[object] | None, description: object
) -> RunMetadata:
    """`config` may be a mapping, or an object with attributes such as argparse's."""
    settings = {} if config is None else config if isinstance(config, Mapping) else vars(config)
    if isinstance(tags, str):
        tags = [tags]
    names = (safe_tag(str(tag).strip())[:MAX_RUN_TAG_LENGTH] for tag in tags or ())
    return RunMetadata(
        config=safe_settings({**about.config, **settings}),
        tags=list(dict.fromkeys([*about.tags, *filter(None, names)]))[:MAX_RUN_TAGS],
        description=str(description or about.description)[:MAX_TEXT_LENGTH],
    )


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

LIBRARIES = ("torch", "transformers", "lightning", "deepspeed", "flash_attn", "accelerate", "peft", "trl")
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


@cache
def process_key(pid: int) -> str:
    """Each of a notebook's trainings is an experiment of its own, and they are no sweep."""
    return "" if "ipykernel" in sys.modules else uuid.uuid4().hex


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
    # An empty CUDA_VISIBLE_DEVICES keeps a job off the GPUs.
    return {
        name: str(value)[:80]
        for name, value in found.items()
        if value or (name, value) == (SPEED_VARIABLES[0], "")
    }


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

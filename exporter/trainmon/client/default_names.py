"""The name of a run that nobody has named: `train-lr=3e-4-seed=1-5f2a9c`."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from trainmon.model.run import run_name
from trainmon.model.secrets import MASK, is_secret, safe_settings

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
